#include "threads.h"

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <thread>

#if defined(__linux__)
#include <sched.h>
#endif

namespace sut {
namespace {

// To wake a thread takes as long as a small kernel does, so a helper waits this long for the next.
// A lone helper holds up little of XLA's own work, so it also waits from one update to the next.
constexpr std::chrono::microseconds kLinger{200}, kLingerAlone{2000};

template <class Condition>
void WaitUntil(Condition holds) {
  for (Size turn = 1; !holds(); ++turn) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
    if (turn % 64 == 0) std::this_thread::yield();
  }
}

// It is held for a few instructions, so sleeping on it would cost far more than waiting.
struct SpinLock {
  std::atomic<bool> held{false};

  void lock() {
    WaitUntil([&] { return !held && !held.exchange(true); });
  }
  void unlock() { held = false; }
};

Size CurrentCore() {
#if defined(__linux__)
  return std::max(0, sched_getcpu());
#else
  return 0;
#endif
}

struct Job {
  struct Share {
    std::atomic<Size> next;
    Size end;
    bool claimed;
    char apart[47];  // Keeps the shares on different cache lines.
  };

  const Work& work;
  Buffer<Share> shares;
  Size joined = 0;
  Job* next = nullptr;
  std::atomic<Size> working{0};  // Helpers, that is.
  std::atomic<bool> out_of_memory{false};

  // XLA calls kernels from any of its threads, so it is the core that picks the share.
  Size Claim() {
    Size own = CurrentCore() % shares.size();
    while (std::exchange(shares[own].claimed, true)) own = (own + 1) % shares.size();
    ++joined;
    return own;
  }

  void WorkFrom(Size own) try {
    bool is_first = true;
    for (Size i = 0; i < shares.size(); ++i) {
      Share& share = shares[(own + i) % shares.size()];
      for (Size task; share.next < share.end && (task = share.next++) < share.end;) {
        work(task, std::exchange(is_first, false));
      }
    }
  } catch (const std::bad_alloc&) {
    out_of_memory = true;
  }
};

// XLA may run several kernels at once. Their jobs are listed here while they have tasks to give.
SpinLock list_lock;
Job* open_jobs = nullptr;
std::atomic<Size> jobs_posted{0}, helpers{0};

bool JoinAJob() {
  std::unique_lock lock(list_lock);
  Job* job = open_jobs;
  while (job && job->joined == job->shares.size()) job = job->next;
  if (!job) return false;
  const Size own = job->Claim();
  ++job->working;
  lock.unlock();
  job->WorkFrom(own);
  --job->working;
  return true;
}

void Help() {
  using Clock = std::chrono::steady_clock;
  auto later = [] { return Clock::now() + (helpers == 1 ? kLingerAlone : kLinger); };
  for (auto deadline = later(); Clock::now() < deadline;) {
    const Size seen = jobs_posted;
    if (JoinAJob()) {
      deadline = later();
    } else {
      WaitUntil([&] { return jobs_posted != seen || Clock::now() >= deadline; });
    }
  }
  --helpers;
  while (JoinAJob()) {  // One that was posted just now has counted on this helper.
  }
}

// By the logarithm of their size.
thread_local std::vector<std::unique_ptr<char[]>> spare_blocks[64];

int SizeClass(Size bytes) { return 64 - __builtin_clzll(std::max<Size>(bytes, 64) - 1); }

}  // namespace

void RunTasks(const Pool& pool, Size threads, Size tasks, const Work& work) {
  threads = std::min(threads, tasks);
  if (threads <= 1) {
    for (Size task = 0; task < tasks; ++task) work(task, task == 0);
    return;
  }
  Job job{work, Buffer<Job::Share>(threads)};
  for (Size i = 0; i < threads; ++i) {
    job.shares[i].next = tasks * i / threads;
    job.shares[i].end = tasks * (i + 1) / threads;
    job.shares[i].claimed = false;
  }
  const Size own = job.Claim();
  {
    std::lock_guard lock(list_lock);
    job.next = std::exchange(open_jobs, &job);
  }
  ++jobs_posted;
  for (Size missing = threads - 1 - helpers; missing > 0; --missing) {
    ++helpers;
    pool.schedule(Help);
  }
  job.WorkFrom(own);
  {
    std::lock_guard lock(list_lock);
    Job** link = &open_jobs;
    while (*link != &job) link = &(*link)->next;
    *link = job.next;
  }
  WaitUntil([&] { return job.working == 0; });
  if (job.out_of_memory) throw std::bad_alloc();
}

float* Scratch(Size floats) {
  struct alignas(64) Line {
    float floats[kLine];
  };
  thread_local std::vector<Line> lines(1);
  if (Size(lines.size()) * kLine < floats) lines = std::vector<Line>(Ceil(floats, kLine));
  return reinterpret_cast<float*>(lines.data());
}

void* Borrow(Size bytes) {
  auto& spare = spare_blocks[SizeClass(bytes)];
  if (spare.empty()) return new char[Size(1) << SizeClass(bytes)];
  char* block = spare.back().release();
  spare.pop_back();
  return block;
}

void GiveBack(void* block, Size bytes) {
  spare_blocks[SizeClass(bytes)].emplace_back(static_cast<char*>(block));
}

LiveTokens::LiveTokens(const Array& mask) : places(mask.size), tokens(mask.size) {
  const bool* live = mask.As<bool>();
  Size count = 0;
  for (Size token = 0; token < tokens; ++token) {
    places[count] = token;
    count += live[token];
  }
  found = count;
}

}  // namespace sut
