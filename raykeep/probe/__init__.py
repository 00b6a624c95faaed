"""The probe: a plain process on each node, which outlives the actors and is no worker of Ray's."""
