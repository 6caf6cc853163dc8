#pragma once

#include "common/strided.h"

namespace tx {

// c = a b on the CPU, for the recurrent layers. The rows of c are contiguous.
void matmul(const Strided& a, const Strided& b, const Strided& c);

}  // namespace tx
