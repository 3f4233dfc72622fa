// The threads that read one connection into the ring. They never call Python, which gives them slots, takes
// their tables, and is woken for the rare things that need a decision.
//
// Several threads can take turns at the socket. The one whose turn it is splices a piece into a pipe of its own,
// which moves page references and no bytes, and reserves the piece's place in the slot. It then gives up its
// turn, and reads the pipe into that place while the next thread splices. So each byte is still copied once.
// Pieces are framed in their order, each by the thread that copied it and has it in its cache.

#define PIPE_BYTES (1 << 20)
// A lone thread frames what it has read while that is still in its core's cache. Messages larger than that have
// little to frame, and are read faster in larger pieces.
#define READ_BYTES (512 << 10)
#define LARGE_READ_BYTES (4 << 20)
// Small enough to stay in a core's second-level cache.
#define PREFETCH_BYTES (256 << 10)
#define CACHE_LINE_BYTES 64
#define PIECE_MESSAGES 4096
// SO_RCVLOWAT inside a large part: the kernel wakes the thread for this much, and not for each packet.
#define LOW_WATER_BYTES (256 << 10)
#define LOW_WATER_WAIT_MS 20
// The rate is measured over this many bytes, or this long.
#define WINDOW_BYTES (24 << 20)
#define WINDOW_S 0.05

// All that Python reads. ingestd/receive/receiver.py has the same members.
typedef struct {
    int64_t bytes_received, spliced_bytes;
    int64_t needed_bytes;  // the threads wait for a slot of this size
    int64_t wants_spare_slot, is_ahead_of_parser, is_mid_message;
    int64_t has_ended, error_number;
    const char *fault;
    Counts counts;
} State;

// Tries several threads while a lone one never has to wait for bytes, and keeps them while they are faster.
typedef struct {
    double began, waited_s, lone_rate, retry_at;
    int64_t bytes, slow_windows;
} Window;

typedef struct {
    _Atomic int64_t has_tables;  // Python polls it, and expects it to be the first member
    int socket, wakeup;

    // The locks are taken in the order in which they stand here, and each guards the members below it.
    pthread_mutex_t turn;
    Window window;
    int low_water;
    bool was_drained;

    pthread_mutex_t lock;
    pthread_cond_t changed, splicing_began, needs_python;
    State state;
    Slot spare, overflow;
    int64_t reserved, framed, limit, part_end, piece_bytes, read_bytes, message_limit;
    bool is_automatic, is_splicing, is_stopping, has_news, is_keeping_up, has_asked_for_spare;

    // Guards the reader's tables. The rest of the reader belongs to the thread that frames the next piece or,
    // with no piece under way, to the one that has the turn.
    pthread_mutex_t tables_lock;
    Reader reader;
} Receiver;

static void tell_python(Receiver *receiver)
{
    receiver->has_news = true;
    pthread_cond_signal(&receiver->needs_python);
}

static void stop_locked(Receiver *receiver, int error_number)
{
    receiver->state.error_number = receiver->is_stopping ? receiver->state.error_number : error_number;
    receiver->is_stopping = true;
    pthread_cond_broadcast(&receiver->changed);
    pthread_cond_broadcast(&receiver->splicing_began);
}

// Python takes all tables when it is woken, so only the first one has to wake it.
static void unlock_tables(Receiver *receiver)
{
    const bool is_news = !receiver->has_tables && receiver->reader.first;
    receiver->has_tables = receiver->reader.first != NULL;
    pthread_mutex_unlock(&receiver->tables_lock);
    if (is_news)
        eventfd_write(receiver->wakeup, 1);
}

// With the lock and the reader. Publishes what the other threads may know of the reader.
static void note_reader(Receiver *receiver)
{
    const Reader *const reader = &receiver->reader;
    State *const state = &receiver->state;
    if (reader->counts.pings != state->counts.pings || reader->counts.oversized != state->counts.oversized)
        tell_python(receiver);
    state->counts = reader->counts;
    state->is_mid_message = is_mid_message(reader);
    state->wants_spare_slot = !receiver->spare.bytes && reader->slot.size == reader->slot_bytes &&
                              reader->filled > MIN(WARM_BYTES, reader->slot_bytes) / 8 * 5;
    // The engine gives a spare slot in passing. If it is late, or was the last time, a thread is woken for that.
    const bool is_late = !receiver->is_keeping_up || reader->filled > reader->slot_bytes / 4 * 3;
    if (state->wants_spare_slot && is_late && !receiver->has_asked_for_spare)
        tell_python(receiver);
    receiver->has_asked_for_spare = state->wants_spare_slot && is_late;
    receiver->framed = reader->filled;
    receiver->part_end = reader->part_end;
    receiver->limit = read_limit(reader, receiver->spare.bytes && receiver->is_keeping_up);
    const int64_t due_bytes = reader->bytes_to_skip ? PIPE_BYTES : MAX(0, reader->part_end - reader->filled);
    receiver->piece_bytes = due_bytes + PIECE_MESSAGES * MAX(1, largest_recent(reader));
    receiver->read_bytes = largest_recent(reader) > READ_BYTES ? LARGE_READ_BYTES : READ_BYTES;
    if ((state->fault = reader->fault))
        stop_locked(receiver, 0);
}

// With the turn and the lock, and no piece under way.
static void change_slot(Receiver *receiver)
{
    Reader *const reader = &receiver->reader;
    Slot *const next = bytes_needed(reader) > reader->slot_bytes ? &receiver->overflow : &receiver->spare;
    if (bytes_needed(reader) > overflow_bytes(reader)) {
        reader->fault = "a message is drowned in commands";
        return;
    }
    pthread_mutex_lock(&receiver->tables_lock);
    const Buffer carried = leave_slot(reader);
    unlock_tables(receiver);
    if (!next->bytes) {
        receiver->state.needed_bytes = next == &receiver->spare ? reader->slot_bytes : overflow_bytes(reader);
        receiver->state.wants_spare_slot = false;
        tell_python(receiver);
    }
    while (!next->bytes && !receiver->is_stopping)
        pthread_cond_wait(&receiver->changed, &receiver->lock);
    if (next->bytes)
        enter_slot(reader, *next, carried);
    else
        free(carried.data);
    *next = (Slot){0};
    receiver->reserved = receiver->framed = reader->filled;
}

// With the turn. Waits for room in a slot, and returns false if the connection has ended instead.
static bool find_room(Receiver *receiver, Slot *room, int64_t *due_bytes, bool *is_splicing)
{
    pthread_mutex_lock(&receiver->lock);
    for (*room = (Slot){0}; !room->size && !receiver->is_stopping;) {
        State *const state = &receiver->state;
        const bool is_ahead = state->counts.messages > receiver->message_limit;
        const bool is_idle = receiver->framed == receiver->reserved;
        if (is_idle)
            note_reader(receiver);
        if (is_ahead && !state->is_ahead_of_parser)
            tell_python(receiver);
        state->is_ahead_of_parser = is_ahead;
        if (receiver->is_stopping)
            break;
        if (!is_ahead && receiver->reserved < receiver->limit) {
            const int64_t most = MIN(receiver->piece_bytes, receiver->is_splicing ? PIPE_BYTES : receiver->read_bytes);
            const int64_t size = MIN(receiver->limit - receiver->reserved, most);
            *room = (Slot){receiver->reader.slot.bytes + receiver->reserved, size};
            continue;
        }
        const double began = seconds_now();
        if (is_idle && !is_ahead)
            change_slot(receiver);
        else
            pthread_cond_wait(&receiver->changed, &receiver->lock);
        receiver->window.waited_s += seconds_now() - began;
    }
    *due_bytes = receiver->part_end - receiver->reserved;
    *is_splicing = receiver->is_splicing;
    pthread_mutex_unlock(&receiver->lock);
    return room->size;
}

// With the turn. `due_bytes` are sure to come, unless the sender fails.
static void wait_for_bytes(Receiver *receiver, int64_t due_bytes)
{
    int low_water = LOW_WATER_BYTES;
    while (low_water > 1 && low_water > due_bytes / 2)
        low_water = low_water > 64 << 10 ? low_water / 2 : 1;
    if (low_water != receiver->low_water)
        setsockopt(receiver->socket, SOL_SOCKET, SO_RCVLOWAT, &low_water, sizeof low_water);
    receiver->low_water = low_water;
    const double began = seconds_now();
    poll(&(struct pollfd){.fd = receiver->socket, .events = POLLIN}, 1, low_water > 1 ? LOW_WATER_WAIT_MS : -1);
    receiver->window.waited_s += seconds_now() - began;
}

// With the turn and the lock.
static void choose_threads(Receiver *receiver, int64_t count)
{
    Window *const window = &receiver->window;
    const double now = seconds_now(), span_s = now - window->began;
    if ((window->bytes += count) < WINDOW_BYTES && span_s < WINDOW_S)
        return;
    const double rate = (double)window->bytes / span_s;
    if (receiver->is_splicing) {
        window->slow_windows = rate < window->lone_rate ? window->slow_windows + 1 : 0;
        receiver->is_splicing = window->slow_windows < 3;
        window->retry_at = now + 2 * WINDOW_S;
    } else if (window->waited_s < 0.15 * span_s && now >= window->retry_at) {
        *window = (Window){.lone_rate = rate};
        receiver->is_splicing = true;
        pthread_cond_broadcast(&receiver->splicing_began);
    }
    window->began = now;
    window->bytes = 0;
    window->waited_s = 0;
}

// With the turn. Moves the socket's next bytes into their room, or into the pipe if there is one.
static int64_t take_bytes(Receiver *receiver, Slot room, int pipe, int64_t due_bytes)
{
    const size_t wanted = (size_t)room.size;
    if (receiver->was_drained)
        wait_for_bytes(receiver, due_bytes);
    const ssize_t count = pipe < 0 ? recv(receiver->socket, room.bytes, wanted, MSG_DONTWAIT)
                                   : splice(receiver->socket, NULL, pipe, NULL, wanted, SPLICE_F_NONBLOCK);
    const int error_number = count < 0 ? errno : 0;
    // A short splice may only mean that the pipe has no place for further fragments.
    receiver->was_drained = count < (pipe < 0 ? (ssize_t)wanted : 0);

    pthread_mutex_lock(&receiver->lock);
    if (count > 0) {
        receiver->reserved += count;
        receiver->state.bytes_received += count;
        receiver->state.spliced_bytes += pipe < 0 ? 0 : count;
        if (receiver->is_automatic)
            choose_threads(receiver, count);
    } else if (pipe >= 0 && (error_number == EINVAL || error_number == ENOSYS || error_number == EPERM)) {
        receiver->is_automatic = receiver->is_splicing = false;  // this kernel or sandbox does not splice
    } else if (error_number != EAGAIN && error_number != EINTR) {
        stop_locked(receiver, error_number);
    }
    pthread_mutex_unlock(&receiver->lock);
    return count;
}

// Returns 0, or the number of the error.
static int empty_pipe(int pipe, Slot piece)
{
    while (piece.size) {
        // The kernel copies a page at a time, and waits for memory at each. Prefetching overlaps those waits.
        const int64_t wanted = MIN(piece.size, PREFETCH_BYTES);
        for (int64_t at = 0; at < wanted; at += CACHE_LINE_BYTES)
            __builtin_prefetch(piece.bytes + at, 0, 2);
        const ssize_t count = read(pipe, piece.bytes, (size_t)wanted);
        if (count <= 0 && (!count || errno != EINTR))
            return count ? errno : EIO;
        piece = count > 0 ? (Slot){piece.bytes + count, piece.size - count} : piece;
    }
    return 0;
}

static void frame_piece(Receiver *receiver, Slot piece, int error_number)
{
    Reader *const reader = &receiver->reader;
    pthread_mutex_lock(&receiver->lock);
    while (reader->slot.bytes + receiver->framed != piece.bytes)
        pthread_cond_wait(&receiver->changed, &receiver->lock);
    pthread_mutex_unlock(&receiver->lock);

    pthread_mutex_lock(&receiver->tables_lock);
    reader->fault = error_number ? "bytes could not be copied into the ring" : reader->fault;
    frame_bytes(reader, piece.size);
    unlock_tables(receiver);

    pthread_mutex_lock(&receiver->lock);
    note_reader(receiver);
    pthread_cond_broadcast(&receiver->changed);
    pthread_mutex_unlock(&receiver->lock);
}

// Runs until the connection ends. `pipe` is this thread's own, or -1 twice. A helper works only while splicing.
static void keep_receiving(Receiver *receiver, const int pipe[2], bool is_helper)
{
    for (;;) {
        if (is_helper) {
            pthread_mutex_lock(&receiver->lock);
            while (!receiver->is_splicing && !receiver->is_stopping)
                pthread_cond_wait(&receiver->splicing_began, &receiver->lock);
            pthread_mutex_unlock(&receiver->lock);
        }
        Slot piece;
        int64_t due_bytes;
        bool is_splicing;
        pthread_mutex_lock(&receiver->turn);
        const bool goes_on = find_room(receiver, &piece, &due_bytes, &is_splicing);
        piece.size = goes_on ? take_bytes(receiver, piece, is_splicing ? pipe[1] : -1, due_bytes) : 0;
        pthread_mutex_unlock(&receiver->turn);
        if (!goes_on)
            return;
        if (piece.size > 0)
            frame_piece(receiver, piece, is_splicing ? empty_pipe(pipe[0], piece) : 0);
    }
}
