#include "experiments/model/shards.h"

#include <sys/param.h>

enum { GRAIN = 8 }; /* as the optimiser's kernel needs */

moe_extent moe_extent_overlap(moe_extent a, moe_extent b)
{
    const size_t begin = MAX(a.begin, b.begin);
    return (moe_extent){begin, MAX(begin, MIN(a.end, b.end))};
}

static size_t share_begin(const moe_bucket *bucket, size_t holder)
{
    const size_t grains = moe_extent_count(bucket->whole) / GRAIN;
    return bucket->whole.begin +
           GRAIN * (grains / bucket->holders * holder + MIN(holder, grains % bucket->holders));
}

moe_extent moe_bucket_share(const moe_bucket *bucket, int holder)
{
    return (moe_extent){share_begin(bucket, holder), share_begin(bucket, holder + 1)};
}
