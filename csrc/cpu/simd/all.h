// Every inner loop, in the order that they build on each other.
// clang-format off
#include "math.h"
#include "linear.h"
#include "rotation.h"
#include "codes.h"
#include "pair_products.h"
#include "byte_products.h"
#include "packed.h"
#include "page_products.h"
#include "attention.h"
#include "latent.h"
#include "rows.h"
#include "ranking.h"
#include "scan.h"
// clang-format on

static_assert(kLanes <= kMaxLanes);

constexpr Kernels kThisBackend = {interleave,
                                  multiply,
                                  mix,
                                  round_row,
                                  multiply_packed,
                                  read_packed_row,
                                  apply_gate,
                                  times,
                                  times_transposed,
                                  round_query,
                                  attend_tile,
                                  keys_as_values,
                                  read_row,
                                  dots,
                                  exponentiate,
                                  attend_rows,
                                  find_cut,
                                  scan_tile,
                                  attend_chosen,
                                  checksum};
