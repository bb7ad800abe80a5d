#include "router/placement.h"

int moe_placement_first(moe_placement placement, int place)
{
    const int spare = placement.experts % placement.places;
    return place * (placement.experts / placement.places) + (place < spare ? place : spare);
}

int moe_placement_count(moe_placement placement, int place)
{
    return moe_placement_first(placement, place + 1) - moe_placement_first(placement, place);
}

int moe_placement_owner(moe_placement placement, int expert)
{
    int place = 0;
    while (moe_placement_first(placement, place + 1) <= expert)
        place++;
    return place;
}

moe_status moe_choose_expert_ranks(int ranks, int experts, int requested, int *expert_ranks)
{
    int largest = ranks < experts ? ranks : experts;
    while (largest > 1 && ranks % largest != 0)
        largest--;
    if (requested > 0 && ranks % requested != 0)
        return MOE_REFUSE("expert-ranks is %d, which does not divide the %d ranks into equal groups; "
                          "use a divisor, such as --expert-ranks %d",
                          requested, ranks, largest);
    if (requested > experts)
        return MOE_REFUSE("expert-ranks is %d, but there are only %d experts, so a rank would hold none; "
                          "use --expert-ranks %d or more experts",
                          requested, experts, largest);
    *expert_ranks = requested > 0 ? requested : largest;
    return MOE_OK;
}
