// The tiles with which Hopper runs each width.
#include "attention/hopper/kernel.cuh"
#include "attention/passes.h"

// After the widths come a tile's rows, a step's rows and the stages. Each entry is the quickest that was measured.
struct tiles_of_64 {
  using forward = hopper_tile<attention_tile<FORWARD, 64, 64, 192, 128, 4>, HOLDS_OWN>;
  using queries = hopper_tile<attention_tile<QUERY_GRADIENT, 64, 64, 192, 64, 6>, HOLDS_OWN>;
  using keys = hopper_tile<attention_tile<KEY_VALUE_GRADIENT, 64, 64, 128, 96, 6>,
                           HOLDS_OWN | MOST_REGISTERS | QUEUES_SCORES | TAKES_TURNS>;
};

struct tiles_of_128 {
  using forward = hopper_tile<attention_tile<FORWARD, 128, 128, 128, 128, 3>, HOLDS_OWN>;
  using queries = hopper_tile<attention_tile<QUERY_GRADIENT, 128, 128, 192, 64, 4>, QUEUES_SCORES | TAKES_TURNS>;
  using keys = hopper_tile<attention_tile<KEY_VALUE_GRADIENT, 128, 128, 128, 64, 4>, TAKES_TURNS>;
};

struct tiles_of_192 {
  using forward = hopper_tile<attention_tile<FORWARD, 192, 128, 192, 96, 2>>;
  using queries = hopper_tile<attention_tile<QUERY_GRADIENT, 192, 128, 128, 64, 3>>;
  using keys = hopper_tile<attention_tile<KEY_VALUE_GRADIENT, 192, 128, 128, 48, 4>, TAKES_TURNS | MOST_REGISTERS>;
};

struct tiles_of_256 {
  using forward = hopper_tile<attention_tile<FORWARD, 256, 256, 128, 80, 2>>;
  using queries = hopper_tile<attention_tile<QUERY_GRADIENT, 256, 256, 128, 48, 2>>;
  using keys = hopper_tile<attention_tile<KEY_GRADIENT, 256, 256, 128, 48, 2>>;
  using values = hopper_tile<attention_tile<VALUE_GRADIENT, 256, 256, 128, 80, 2>>;
};

struct tiles_of_512 {
  using forward = hopper_tile<attention_tile<FORWARD, 512, 512, 64, 32, 2>>;
  using queries = hopper_tile<attention_tile<QUERY_GRADIENT, 512, 512, 64, 16, 2>>;
  using keys = hopper_tile<attention_tile<KEY_GRADIENT, 512, 512, 64, 16, 2>>;
  using values = hopper_tile<attention_tile<VALUE_GRADIENT, 512, 512, 64, 32, 2>>;
};

bool attend_on_hopper(const attention_pass &pass, const fo_gpu *gpu) {
  bool launched = true;
  auto launch = [&](auto tile) {
    using Tile = decltype(tile);
    launched &=
        (pass.own[0].dtype == FO_BF16 ? launch_on_hopper<FO_BF16, Tile> : launch_on_hopper<FO_F16, Tile>)(pass, gpu);
  };
  int64_t v_width = pass.other[1].shape[3], width = fo_max(pass.other[0].shape[3], v_width);
  if (width <= 64) {
    for_tiles_of<tiles_of_64>(pass, launch);
  } else if (width <= 128) {
    for_tiles_of<tiles_of_128>(pass, launch);
  } else if (width <= 192 && v_width <= 128) {
    for_tiles_of<tiles_of_192>(pass, launch);
  } else if (width <= 256) {
    for_tiles_of<tiles_of_256>(pass, launch);
  } else {
    for_tiles_of<tiles_of_512>(pass, launch);
  }
  return launched;
}
