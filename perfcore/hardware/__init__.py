"""What the hardware is: the datasheet catalogue, local devices and NVML telemetry."""
