#include "experiments/model/shards.h"

#include <sys/param.h>

enum { GRAIN = 8 }; /* as the optimiser's kernel needs */

moe_range moe_range_overlap(moe_range a, moe_range b)
{
    const size_t begin = MAX(a.begin, b.begin);
    return (moe_range){begin, MAX(begin, MIN(a.end, b.end))};
}

static size_t share_begin(const moe_bucket *bucket, size_t holder)
{
    const size_t grains = moe_range_count(bucket->whole) / GRAIN;
    return bucket->whole.begin +
           GRAIN * (grains / bucket->holders * holder + MIN(holder, grains % bucket->holders));
}

moe_range moe_bucket_share(const moe_bucket *bucket, int holder)
{
    return (moe_range){share_begin(bucket, holder), share_begin(bucket, holder + 1)};
}
