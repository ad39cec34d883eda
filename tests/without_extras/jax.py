raise ModuleNotFoundError("hidden from the processes that tests start", name=__name__)
