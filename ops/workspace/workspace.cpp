// The workspace's kernels on the CPU.
#include "copy_cpu.h"

using namespace opbuild;

void append(MutableTensor block, Tensor key, Tensor value, int64_t end,
            std::optional<Tensor> counter) {
  workspace::run(workspace::plan_append(block, key, value, end, counter));
}

// The CPU has no graphs.
std::optional<uint64_t> watch_capture(Tensor) { return {}; }
std::optional<uint64_t> pop_finished_capture() { return {}; }

OPBUILD_EXPORT(append);
OPBUILD_EXPORT(watch_capture);
OPBUILD_EXPORT(pop_finished_capture);
