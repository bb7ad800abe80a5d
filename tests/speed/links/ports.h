/* Keeps the time of slow links, and moves no data. Each rank has a port of one rate in each direction, which
 * the lanes that are moving bytes through it share evenly. Times follow from when the messages were posted,
 * so they do not depend on who asks, or how often. An idle port saves nothing up.
 *
 * It holds no pointer, so processes may share it. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum {
    PORT_RANKS = 16,
    PORT_TOPICS = 32,
    LANE_MESSAGES = 256,   /* under way at once */
    BUFFERED_BYTES = 4096, /* a larger message moves only once its receive is posted too */
};

/* Its messages move one after another, and count from 0. */
typedef struct {
    int source, destination, topic;
} port_lane;

typedef struct {
    port_lane name;
    int64_t sends, receives; /* posted */
    _Atomic int64_t crossed;
    bool is_moving;
    double bytes[LANE_MESSAGES]; /* yet to cross */
    double crossed_seconds[LANE_MESSAGES];
} lane_state;

typedef struct {
    pthread_mutex_t lock;
    double bytes_per_second, latency_seconds;
    double seconds;              /* up to which the bytes are counted */
    _Atomic double next_seconds; /* when the next message will have crossed */
    int moving_count, moving[PORT_RANKS * PORT_RANKS * PORT_TOPICS];
    lane_state lanes[PORT_RANKS * PORT_RANKS * PORT_TOPICS];
} slow_ports;

/* `ports` is zeroed. */
void ports_open(slow_ports *ports, double bytes_per_second, double latency_seconds);

/* Each gives the message's number in its lane. */
int64_t ports_send(slow_ports *ports, port_lane lane, double bytes, double now);
int64_t ports_receive(slow_ports *ports, port_lane lane, double now);

/* Whether its last byte has left the sender; and has reached the receiver. */
bool ports_has_left(slow_ports *ports, port_lane lane, int64_t message, double now);
bool ports_has_arrived(slow_ports *ports, port_lane lane, int64_t message, double now);
