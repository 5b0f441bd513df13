// The workspace's kernels on the CPU.
#include "copy_cpu.h"

using namespace opbuild;

// The CPU has no graphs.
std::optional<uint64_t> watch_capture(Tensor) { return {}; }
std::optional<uint64_t> pop_finished_capture() { return {}; }

OPBUILD_EXPORT_AS(append, workspace::append);
OPBUILD_EXPORT(watch_capture);
OPBUILD_EXPORT(pop_finished_capture);
