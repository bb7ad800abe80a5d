/* From the text of a --link to a link: a name, a bus bandwidth, a profile, or another tool's output. */
#pragma once

#include "experiments/pricing/link.h"

/* Adds what a --link stands for: one link, each path of a profile, or each link in a paste. */
moe_status moe_links_add(moe_links *links, const char *text);
void moe_links_free(moe_links *links);
