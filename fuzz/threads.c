// The receiving threads over a real socket, for ThreadSanitizer. This file plays the part of ingestd/receive.
//
// Each seed chooses a stream, the threads, the size of slots and of writes, and whether the receiver is stopped
// half-way. The messages must be those that a plain loop finds. It does without libFuzzer, whose counters race.

#include "../core/core.c"
#include "plain_loop.h"

#define MOST_THREADS 4
#define MAX_MESSAGE_BYTES 300000

typedef struct {
    Receiver *receiver;
    int pipe[2];
    bool is_helper;
    pthread_t id;
} Thread;

typedef struct {
    Buffer wire;
    size_t write_bytes;
    int socket;
} Sender;

static void *receive(void *argument)
{
    Thread *const thread = argument;
    receiver_run(thread->receiver, thread->pipe[0], thread->pipe[1], thread->is_helper);
    return NULL;
}

static void *send_all(void *argument)
{
    Sender *const sender = argument;
    const Buffer wire = sender->wire;
    ssize_t count = 1;
    for (size_t at = 0; at < wire.size && count > 0; at += (size_t)count)
        count = send(sender->socket, wire.data + at, MIN(sender->write_bytes, wire.size - at), MSG_NOSIGNAL);
    close(sender->socket);
    return NULL;
}

// A small allowance of messages makes the threads wait for this side, too.
static State take_tables(Receiver *receiver, Found *found)
{
    State state;
    const bool may_leave_table = random() % 2;
    for (TableHead *table; (table = receiver_take(receiver, found->messages + 100, may_leave_table, &state));
         table_free(table)) {
        count_table(found, table);
        // As a reused slot would be, so that a thread which still uses it is caught.
        if (table->is_slots_last)
            memset((void *)table->slot, 0, 256);
    }
    return state;
}

// Parts of many sizes, with heartbeats among them, and now and then a fault.
static Buffer random_stream(void)
{
    Buffer wire = {0};
    const long largest = (long[]){30, 3000, 100000, 400000}[random() % 4];
    while (wire.size < (size_t)MIN(1000 * largest, 4 << 20)) {
        const uint64_t size = (uint64_t)(random() % largest), big_endian = htobe64(size);
        if (random() % 50 == 0)
            append(&wire, LITERAL("\4\7\4PING\0\0"));
        append_byte(&wire, random() % 5000 ? LONG | (random() % 3 ? MORE : 0) : 0x80);
        append(&wire, bytes_at(&big_endian, 8));
        long noise[512];
        for (size_t i = 0; i < MIN(COUNT(noise), size / sizeof *noise + 1); i++)
            noise[i] = random();
        for (uint64_t at = 0; at < size; at += sizeof noise - 1)
            append(&wire, bytes_at(noise, MIN(sizeof noise - 1, size - at)));
    }
    return wire;
}

static void run_once(void)
{
    int sockets[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, sockets))
        abort();
    const int count = 1 + (int)(random() % MOST_THREADS), wakeup = eventfd(0, 0);
    const int64_t slot_bytes = (int64_t[]){16 << 10, 128 << 10, 1 << 20}[random() % 3];
    Sender sender = {random_stream(), (size_t[]){997, 50000, 1 << 20}[random() % 3], sockets[1]};
    fcntl(sockets[0], F_SETFL, O_NONBLOCK);
    Scanner *const scanner = scanner_new(0, NULL, 0, NULL);
    Receiver *const receiver =
        receiver_new(sockets[0], wakeup, scanner, slot_bytes, MAX_MESSAGE_BYTES, count, random() % 2);
    // As if the window were full and the thread had never waited, so that helpers join in at once.
    receiver->window = (Window){.began = seconds_now() - 1, .bytes = WINDOW_BYTES};

    Thread threads[MOST_THREADS];
    pthread_t sending;
    for (int index = 0; index < count; index++) {
        threads[index] = (Thread){receiver, {-1, -1}, index > 0, 0};
        if (count > 1 && pipe(threads[index].pipe))
            abort();
        pthread_create(&threads[index].id, NULL, receive, threads + index);
    }
    pthread_create(&sending, NULL, send_all, &sender);

    Found found = {0};
    Buffer slots = {0};
    const int64_t stop_at = random() % 4 == 0 ? (int64_t)sender.wire.size / 2 : INT64_MAX;
    for (State state = {0}; !state.has_ended && state.bytes_received < stop_at;) {
        receiver_wait(receiver, 0.0001);
        state = take_tables(receiver, &found);
        const int64_t wanted = state.needed_bytes ? state.needed_bytes : state.wants_spare_slot * slot_bytes;
        if (wanted) {
            uint8_t *const slot = must_have(malloc((size_t)wanted));
            append(&slots, bytes_at(&slot, sizeof slot));
            receiver_give_slot(receiver, slot, wanted, random() % 2);
        }
    }
    receiver_stop(receiver);
    for (int index = 0; index < count; index++) {
        pthread_join(threads[index].id, NULL);
        close(threads[index].pipe[0]);
        close(threads[index].pipe[1]);
    }
    const State state = take_tables(receiver, &found);
    close(sockets[0]);
    pthread_join(sending, NULL);
    found.oversized = state.counts.oversized;
    assert(state.fault || stop_at != INT64_MAX || state.bytes_received == (int64_t)sender.wire.size);
    assert_same(found, plain_loop(sender.wire.data, (size_t)state.bytes_received, MAX_MESSAGE_BYTES));

    for (size_t at = 0; at < slots.size; at += sizeof(void *))
        free(*(void **)(slots.data + at));
    free(slots.data);
    free(sender.wire.data);
    receiver_free(receiver);
    scanner_free(scanner);
    close(wakeup);
}

// The arguments are the seconds to run for, and the first seed.
int main(int count, char **arguments)
{
    const double until = seconds_now() + (count > 1 ? atof(arguments[1]) : 60);
    for (unsigned seed = count > 2 ? (unsigned)atol(arguments[2]) : 1; seconds_now() < until; seed++) {
        fprintf(stderr, "\rseed %u ", seed);
        srandom(seed);
        run_once();
    }
    fputs("\n", stderr);
}
