// opbuild::Half and opbuild::BFloat16 without the binding, and x86's conversions of whole vectors.
#pragma once

#include <cstring>
#ifdef __F16C__
#include <immintrin.h>
#endif

#include "dtype.h"
