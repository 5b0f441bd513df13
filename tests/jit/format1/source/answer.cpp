#include <opbuild/op.h>

#include "value.h"

int64_t answer() { return VALUE + MORE; }
OPBUILD_EXPORT(answer);
