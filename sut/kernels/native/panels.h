// Products with weights that were packed once for many calls, as in decoding.
#pragma once

#include "products.h"

namespace sut {

// Some columns of one expert's matrix, as panels [ceil(width / kStrip)][units][kStrip] with zeros
// past its edges. A unit is one term in float32, or two neighbouring terms in bfloat16.
struct Panels {
  const float* at;
  Size depth, width;
  bool bfloat16;

  Size Units() const { return bfloat16 ? Ceil(depth, 2) : depth; }
};

// output = or += scale * (input @ panels + bias), for each row. `next` is what will be read after.
void MultiplyPanels(const Row* rows, Size count, const Panels& panels, const float* bias, bool add,
                    const float* next);

}  // namespace sut
