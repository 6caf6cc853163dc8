#pragma once

#include "common/strided.h"

namespace tx {

// c = a b + bias on the CPU. The rows of c are contiguous, and so is the bias.
void matmul(const Strided& a, const Strided& b, const Strided& c, char* bias = nullptr);

}  // namespace tx
