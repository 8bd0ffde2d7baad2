"""The paper's learning algorithm and networks, which train the policy of `rlgc-paper`."""
