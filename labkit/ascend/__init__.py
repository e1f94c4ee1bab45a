"""The chips: number formats, their units, the operators, and the CPU and NPU back ends."""
