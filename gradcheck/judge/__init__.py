"""From a Problem to an Outcome for each input. It does not know where a Problem comes from."""
