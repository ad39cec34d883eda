import gradcheck

gradcheck.use_logical_cpus(2)  # for the replica cases; it must come before the first op
