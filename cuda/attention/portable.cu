// The tiles with which the portable kernel runs each width.
#include "attention/portable.cuh"

#include "attention/passes.h"

// After the widths come a tile's rows, a step's rows and the stages; then the bands and the blocks.
struct portable_tiles_of_64 {
  using forward = portable_tile<attention_tile<FORWARD, 64, 64, 128, 64, 2>, 2, 2>;
  using queries = portable_tile<attention_tile<QUERY_GRADIENT, 64, 64, 128, 64, 2>, 2, 2>;
  using keys = portable_tile<attention_tile<KEY_VALUE_GRADIENT, 64, 64, 128, 32, 2>, 2, 2>;
};

struct portable_tiles_of_128 {
  using forward = portable_tile<attention_tile<FORWARD, 128, 128, 128, 64, 2>, 2, 2>;
  using queries = portable_tile<attention_tile<QUERY_GRADIENT, 128, 128, 128, 32, 2>, 2, 2>;
  using keys = portable_tile<attention_tile<KEY_VALUE_GRADIENT, 128, 128, 64, 64, 2>, 1, 2>;
};

struct portable_tiles_of_256 {
  using forward = portable_tile<attention_tile<FORWARD, 256, 256, 64, 64, 1>, 1, 2>;
  using queries = portable_tile<attention_tile<QUERY_GRADIENT, 256, 256, 64, 32, 1>, 1, 2>;
  using keys = portable_tile<attention_tile<KEY_GRADIENT, 256, 256, 64, 32, 1>, 1, 2>;
  using values = portable_tile<attention_tile<VALUE_GRADIENT, 256, 256, 64, 32, 2>, 1, 2>;
};

struct portable_tiles_of_512 {
  using forward = portable_tile<attention_tile<FORWARD, 512, 512, 64, 16, 1>, 1, 1>;
  using queries = portable_tile<attention_tile<QUERY_GRADIENT, 512, 512, 32, 16, 1>, 1, 1>;
  using keys = portable_tile<attention_tile<KEY_GRADIENT, 512, 512, 32, 16, 1>, 1, 1>;
  using values = portable_tile<attention_tile<VALUE_GRADIENT, 512, 512, 64, 16, 1>, 1, 1>;
};

void attend_portably(const attention_pass &pass, const fo_gpu *gpu) {
  auto launch = [&](auto tile) {
    using Tile = decltype(tile);
    (pass.own[0].dtype == FO_BF16 ? launch_portably<FO_BF16, Tile> : launch_portably<FO_F16, Tile>)(pass, gpu);
  };
  int64_t width = fo_max(pass.other[0].shape[3], pass.other[1].shape[3]);
  if (width <= 64) return for_tiles_of<portable_tiles_of_64>(pass, launch);
  if (width <= 128) return for_tiles_of<portable_tiles_of_128>(pass, launch);
  if (width <= 256) return for_tiles_of<portable_tiles_of_256>(pass, launch);
  for_tiles_of<portable_tiles_of_512>(pass, launch);
}
