// The device's side of programmatic dependent launch (PDL).
#pragma once

namespace opbuild::device {

// A kernel that is launched as a dependent may start before the one ahead has ended, and must call
// this before it reads or writes global memory.
__device__ inline void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Safe before await_inputs(): L2 is coherent, so a later write to the line is still seen.
__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace opbuild::device
