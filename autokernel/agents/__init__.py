"""The search for kernels: proposers, LLM roles, the tuner and the loop that schedules them."""
