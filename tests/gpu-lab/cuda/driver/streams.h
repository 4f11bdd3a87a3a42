// Streams, and the check that whatever shares memory across them is put in order.
//
// Work only runs when the host waits for something that follows it, so it runs as late as a card
// may run it. Each piece has a vector clock, which tells what is sure to have ended before it begins.
// Two pieces race if neither is sure of the other and one writes what the other touches.
#pragma once
#include <deque>
#include <list>
#include <optional>
#include <string_view>

#include "../work.h"

// For each stream, how many of its pieces of work have ended.
struct Clock : std::vector<u64> {
    u64 of(size_t stream) const { return stream < size() ? (*this)[stream] : 0; }

    void raise(size_t stream, u64 count) {
        resize(std::max(size(), stream + 1));
        (*this)[stream] = std::max((*this)[stream], count);
    }

    void join(const Clock &other) {
        for (size_t stream = 0; stream < other.size(); stream++) raise(stream, other[stream]);
    }
};

class Streams {
    struct Queued {
        Work work;
        Clock after;
        std::optional<size_t> checksum;  // Of its source on the host, when it was queued.
    };
    struct Ended {
        std::string name;
        u64 number;
        Footprint footprint;
    };
    struct Stream {
        std::deque<Queued> queue;
        std::deque<Ended> history;  // Whatever some work may yet race with.
        Clock clock;                // What the next piece will follow.
        u64 queued = 0, ended = 0;
    };

    std::deque<Stream> streams;
    Clock host;  // What the host has waited for.

    static size_t checksum(Range range) {
        return std::hash<std::string_view>()({(const char *)range.start, range.size()});
    }

    // Both are sorted.
    static bool meet(const std::vector<Range> &first, const std::vector<Range> &second) {
        for (auto a = first.begin(), b = second.begin(); a != first.end() && b != second.end();) {
            if (a->meets(*b)) return true;
            if (a->end < b->end) ++a;
            else ++b;
        }
        return false;
    }

    bool will_write(Range range) const {
        for (const Stream &stream : streams)
            for (const Queued &one : stream.queue)
                if (one.work.host_target.meets(range)) return true;
        return false;
    }

    void check(const Queued &one, const Footprint &own) const {
        for (size_t other = 0; other < streams.size(); other++) {
            auto &history = streams[other].history;
            for (auto it = history.rbegin(); it != history.rend() && it->number > one.after.of(other); ++it) {
                const Footprint &theirs = it->footprint;
                bool overwrites = meet(own.written, theirs.written) || meet(own.written, theirs.read);
                if (overwrites || meet(own.read, theirs.written))
                    throw Fault("a race between streams, with " + it->name);
            }
        }
    }

    void run_next(size_t id) {
        Stream &stream = streams[id];
        Queued one = std::move(stream.queue.front());
        stream.queue.pop_front();
        run_until(one.after);
        try {
            if (one.checksum && *one.checksum != checksum(one.work.host_source))
                throw Fault("the host changed pinned memory before it had waited for the copy");
            Footprint footprint = one.work.run();
            std::ranges::sort(footprint.read);
            std::ranges::sort(footprint.written);
            check(one, footprint);
            seconds += footprint.seconds;
            stream.history.push_back({one.work.name, ++stream.ended, std::move(footprint)});
        } catch (const Fault &fault) {
            throw Fault(one.work.name + ": " + fault.what());
        }
    }

    void run_until(const Clock &clock) {
        for (size_t id = 0; id < clock.size(); id++)
            while (streams[id].ended < clock[id]) run_next(id);
    }

    void forget() {
        for (size_t id = 0; id < streams.size(); id++) {
            u64 known_to_all = host.of(id);
            for (const Stream &other : streams)
                if (!other.queue.empty()) known_to_all = std::min(known_to_all, other.queue.front().after.of(id));
            auto &history = streams[id].history;
            while (!history.empty() && history.front().number <= known_to_all) history.pop_front();
        }
    }

  public:
    double seconds = 0;  // The nominal time of all the work that has run.

    size_t create() {
        streams.emplace_back();
        return streams.size() - 1;
    }

    void queue(size_t id, Work work) {
        Stream &stream = streams[id];
        stream.clock.join(host);
        std::optional<size_t> sum;
        if (work.host_source.size() && !will_write(work.host_source)) sum = checksum(work.host_source);
        stream.queue.push_back({std::move(work), stream.clock, sum});
        stream.clock.raise(id, ++stream.queued);
    }

    // The end of all that has been queued on one stream, or on any.
    Clock end_of(size_t id) const { return streams[id].clock; }

    Clock end_of_all() const {
        Clock clock;
        for (const Stream &stream : streams) clock.join(stream.clock);
        return clock;
    }

    void put_after(size_t id, const Clock &clock) { streams[id].clock.join(clock); }

    void put_all_after(const Clock &clock) { host.join(clock); }

    void wait_for(const Clock &clock) {
        run_until(clock);
        host.join(clock);
        forget();
    }
};
