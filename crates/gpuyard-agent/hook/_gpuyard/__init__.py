"""The inside of gpuyard's hook. Whatever fails here, the job goes on as it would have."""
