/* The sources of links that are files, and what every source does to its links. */
#pragma once

#include "experiments/pricing/link.h"

/* Each adds a file's links, or the one that is `wanted`, as copies of `start` filled in. A profile's are its
 * paths, by name; those in the output of other tools go by number. */
moe_status moe_links_add_profile(moe_links *links, const char *file, const char *wanted,
                                 const moe_link *start);
moe_status moe_links_add_paste(moe_links *links, const char *file, const char *wanted, const moe_link *start);

/* A sweep that starts high says nothing of latency: below its first size, take its rate and the usual. */
void moe_link_extend_down(moe_link *link);

/* Adds the rates of its bridges, if it has any, to what the link says was measured. */
void moe_link_describe_bridges(moe_link *link);

void moe_links_append(moe_links *links, const moe_link *link);
void moe_link_add_alternative(moe_link *link, const moe_link *alternative);
