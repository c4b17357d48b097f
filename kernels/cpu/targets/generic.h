// The kernels, written once for any vector width. Each .cc file here includes this inside its own
// namespace, after defining kLanes, kTileRows, Floats, Halves, multiply_add, widen and the narrow loads.

#include "../simd.h"

#include "../attention/attention.h"
#include "../attention/attention_store.h"
#include "../attention/latent_attention.h"
#include "../matmul_fusion.h"
#include "../matmul_nibbles.h"
#include "../recurrence.h"

#include "../attention/indexer.h"
#include "../matmul.h"

template <typename Stored>
void store_and_attend(const Attention<Stored>& problem) {
  const std::vector<QueryBlock> blocks = cut_into_blocks(problem);
  // Rows may share pages, so every store comes before any read.
  if (problem.stores) store_tokens(problem, blocks);
  parallel_for(blocks.size(), [&](int64_t task) {
    attend_block(problem, blocks[task], blocks[std::min<size_t>(task + 1, blocks.size() - 1)]);
  });
}

constexpr Kernels kKernels{
    kLanes,
    {matmul<float>, matmul<BFloat16>, matmul<int8_t>, matmul<Float8E4M3>, matmul<Int4s>, matmul<ShiftedInt4s>,
     matmul<Float4s>, store_and_attend<float>, store_and_attend<BFloat16>, store_and_attend<int8_t>,
     store_and_attend<Float8E4M3>, store_and_attend<Float8E5M2>, attend_latents<float>,
     attend_latents<BFloat16>, attend_latents<int8_t>, attend_latents<Float8E4M3>,
     attend_latents<Float8E5M2>, pick_positions<float>, pick_positions<BFloat16>, pick_positions<int8_t>,
     pick_positions<Float8E4M3>, pick_positions<Float8E5M2>, recur}};
