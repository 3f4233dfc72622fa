// The compiled part of ingestd: from a connected socket to tables of frames. ingestd/receive loads it with ctypes,
// so it needs no Python headers. It is one translation unit, and this file has all that Python may call.

#define _GNU_SOURCE
#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <locale.h>
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include "bytes.h"
#include "cbor.h"
#include "json.h"
#include "values.h"
#include "table.h"
#include "scan.h"
#include "reader.h"
#include "receiver.h"
#include "side_stream.h"

#define EXPORTED __attribute__((visibility("default")))

// Raise it here and in ingestd/receive/library.py when a function or a structure that Python uses changes.
EXPORTED const int interface_version = 4;

EXPORTED Scanner *scanner_new(int64_t field_count, const Path *paths, int64_t path_count, const Step *steps)
{
    return new_scanner(field_count, paths, path_count, steps);
}

EXPORTED void scanner_free(Scanner *scanner)
{
    free_scanner(scanner);
}

// For messages that have been framed elsewhere. Message m has the parts from bounds[m] up to bounds[m + 1].
// Returns NULL if a part lies outside the slot, and else a table for `table_free`.
EXPORTED TableHead *scanner_scan(Scanner *scanner, const uint8_t *slot, int64_t slot_bytes, const int64_t *starts,
                                 const int64_t *ends, int64_t parts, const int64_t *bounds, int64_t messages)
{
    for (int64_t part = 0; part < parts; part++)
        if (starts[part] < 0 || starts[part] > ends[part] || ends[part] > slot_bytes)
            return NULL;
    for (int64_t message = 0; message < messages; message++)
        if (bounds[message] < 0 || bounds[message] >= bounds[message + 1] || bounds[message + 1] > parts)
            return NULL;
    Table *const table = new_table(slot);
    for (const int64_t *bound = bounds; bound < bounds + messages; bound++)
        add_message(table, scanner, starts + *bound, ends + *bound, bound[1] - *bound);
    return pack_table(table);
}

EXPORTED void table_free(TableHead *table)
{
    free(table);
}

// `texts` has the fields' names, and then the messages. `values` has a row of `capacity` for each field.
EXPORTED void side_stream_read(const Bytes *texts, int64_t field_count, int64_t message_count, SideMessage *messages,
                               int64_t *frames, double *values, int64_t capacity)
{
    SideReader reader = {
        .fields = texts, .field_count = field_count, .capacity = capacity, .frames = frames, .values = values};
    read_side_messages(&reader, texts + field_count, messages, message_count);
}

// `socket` must not block, and `wakeup` is an eventfd. With `pipes` above 1, that many threads are going to call
// `receiver_run` with a pipe each. They splice always or, with `is_automatic`, while it pays.
EXPORTED Receiver *receiver_new(int socket, int wakeup, Scanner *scanner, int64_t slot_bytes,
                                int64_t max_message_bytes, int pipes, bool is_automatic)
{
    Receiver *const receiver = allocate(sizeof *receiver);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&receiver->needs_python, &monotonic);
    pthread_cond_init(&receiver->changed, NULL);
    pthread_cond_init(&receiver->splicing_began, NULL);
    pthread_mutex_init(&receiver->turn, NULL);
    pthread_mutex_init(&receiver->lock, NULL);
    pthread_mutex_init(&receiver->tables_lock, NULL);
    receiver->socket = socket;
    receiver->wakeup = wakeup;
    receiver->low_water = 1;
    receiver->is_automatic = is_automatic && pipes > 1;
    receiver->is_splicing = !is_automatic && pipes > 1;
    receiver->reader.scanner = scanner;
    receiver->reader.slot_bytes = slot_bytes;
    receiver->reader.max_message_bytes = max_message_bytes;
    return receiver;
}

// Returns when the connection has ended, and this thread's last piece is in a table.
EXPORTED void receiver_run(Receiver *receiver, int pipe_out, int pipe_in, bool is_helper)
{
    keep_receiving(receiver, (int[]){pipe_out, pipe_in}, is_helper);
    pthread_mutex_lock(&receiver->lock);
    receiver->state.has_ended = true;
    tell_python(receiver);
    pthread_mutex_unlock(&receiver->lock);
}

EXPORTED void receiver_stop(Receiver *receiver)
{
    pthread_mutex_lock(&receiver->lock);
    stop_locked(receiver, 0);
    pthread_mutex_unlock(&receiver->lock);
    // This ends the poll of the thread that has the turn.
    shutdown(receiver->socket, SHUT_RD);
}

// Waits until the threads need something or have ended, or for the timeout.
EXPORTED void receiver_wait(Receiver *receiver, double timeout_s)
{
    const double until = seconds_now() + timeout_s;
    const struct timespec deadline = {(time_t)until, (long)(1e9 * (until - floor(until)))};
    pthread_mutex_lock(&receiver->lock);
    while (!receiver->has_news && !pthread_cond_timedwait(&receiver->needs_python, &receiver->lock, &deadline))
        ;
    receiver->has_news = false;
    pthread_mutex_unlock(&receiver->lock);
}

// Unless the connection's consumers keep up, the threads fill their slot to its end before they take this one.
EXPORTED void receiver_give_slot(Receiver *receiver, uint8_t *bytes, int64_t size, bool is_keeping_up)
{
    pthread_mutex_lock(&receiver->lock);
    receiver->is_keeping_up = is_keeping_up;
    const bool is_overflow = size > receiver->reader.slot_bytes;
    *(is_overflow ? &receiver->overflow : &receiver->spare) = (Slot){bytes, size};
    if (is_overflow == (receiver->state.needed_bytes > receiver->reader.slot_bytes))
        receiver->state.needed_bytes = 0;
    receiver->state.wants_spare_slot = false;
    pthread_cond_broadcast(&receiver->changed);
    pthread_mutex_unlock(&receiver->lock);
}

// Gives the state, and the oldest table for `table_free`, or NULL. Only a slot's last table has others behind it.
// The threads pause once they have framed more than `message_limit` messages in all.
// With `may_leave_table`, one that still grows is left to grow, if the threads want nothing but a spare slot.
EXPORTED TableHead *receiver_take(Receiver *receiver, int64_t message_limit, bool may_leave_table, State *state)
{
    pthread_mutex_lock(&receiver->lock);
    receiver->message_limit = message_limit;
    if (receiver->state.is_ahead_of_parser && receiver->state.counts.messages <= message_limit) {
        receiver->state.is_ahead_of_parser = false;
        pthread_cond_broadcast(&receiver->changed);
    }
    *state = receiver->state;
    pthread_mutex_unlock(&receiver->lock);
    pthread_mutex_lock(&receiver->tables_lock);
    const Table *const oldest = receiver->reader.first;
    const bool wants_only_spare = state->wants_spare_slot && !state->is_ahead_of_parser && !state->has_ended;
    const bool leaves = may_leave_table && wants_only_spare && oldest && !oldest->head.is_slots_last;
    Table *const table = leaves ? NULL : take_table(&receiver->reader);
    unlock_tables(receiver);
    return table ? pack_table(table) : NULL;
}

// Call it after every thread has returned, and all tables are taken.
EXPORTED void receiver_free(Receiver *receiver)
{
    free(receiver);
}
