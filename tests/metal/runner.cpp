// Runs Metal kernels on the CPU. tests/metal_emulation.py builds this with the shaders in "shaders.metal" and a
// KERNEL(name) for each in "kernels.inc", and sends it launches on stdin.
//
// A launch is a Header, then for each argument an Argument and its bytes. The reply is the bytes of every buffer
// that the kernel may write, after one int64 with a bit for each such argument. Each buffer gets an allocation that
// ends where it does, so ASan sees any overrun. The 32 lanes of a simdgroup are fibers, which take turns.

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <sanitizer/asan_interface.h>

#include "shaders.metal"

namespace {

struct Header {
  char name[64];
  int64_t threads[3], group[3], arguments;
};

enum Kind : int64_t { BUFFER, INT64, FLOAT32 };

struct Argument {
  Kind kind;
  int64_t size, misalignment;
};

struct Bound : Argument {
  char* bytes;
  bool writable;
};

Header launch;
std::vector<Bound> bound;

void require(bool holds, const char* what) {
  if (holds) return;
  fprintf(stderr, "%s: %s\n", launch.name, what);
  _Exit(1);
}

// Fibers. swapcontext makes a system call at each switch, which would take most of the time.

extern "C" void switch_stack(void** save, void* load) asm("switch_stack");
#if defined(__x86_64__)
constexpr int FRAME_WORDS = 8, RETURN_WORD = 6;
asm(".text\n.globl switch_stack\nswitch_stack:\n"
    "push %rbp\npush %rbx\npush %r12\npush %r13\npush %r14\npush %r15\n"
    "mov %rsp, (%rdi)\nmov %rsi, %rsp\n"
    "pop %r15\npop %r14\npop %r13\npop %r12\npop %rbx\npop %rbp\nret\n");
#elif defined(__aarch64__)
constexpr int FRAME_WORDS = 20, RETURN_WORD = 1;
#define PAIRS(op)                                                                                             \
  op " x29, x30, [sp]\n" op " x19, x20, [sp, 16]\n" op " x21, x22, [sp, 32]\n" op " x23, x24, [sp, 48]\n"     \
  op " x25, x26, [sp, 64]\n" op " x27, x28, [sp, 80]\n" op " d8, d9, [sp, 96]\n" op " d10, d11, [sp, 112]\n" \
  op " d12, d13, [sp, 128]\n" op " d14, d15, [sp, 144]\n"
asm(".text\n.p2align 2\n.globl switch_stack\nswitch_stack:\nsub sp, sp, 160\n" PAIRS("stp")
    "mov x2, sp\nstr x2, [x0]\nmov sp, x1\n" PAIRS("ldp") "add sp, sp, 160\nret\n");
#else
#error "the fibers are written for x86-64 and arm64"
#endif

constexpr uint STACK_WORDS = 1 << 15;
alignas(16) void* stacks[LANES][STACK_WORDS];
void* fibers[LANES + 1];  // the last is the scheduler
uint current_lane, waiting;
uint3 first_position;
float4 offered[LANES], reduced[2];
std::function<void()> current_kernel;

void next_lane() {
  const uint lane = current_lane++;
  switch_stack(&fibers[lane], fibers[lane + 1]);
}

void lane_main() {
  for (;;) {
    current_kernel();
    next_lane();
  }
}

void run_simdgroup() {
  for (;;) {
    current_lane = waiting = 0;
    switch_stack(&fibers[LANES], fibers[0]);
    if (waiting == 0) return;
    require(waiting == LANES, "some lanes returned while others wait in a simd function");
    float top = offered[0][0];
    for (uint lane = 1; lane < LANES; lane++) top = std::fmax(top, offered[lane][0]);
    for (uint step = LANES / 2; step > 0; step /= 2) {
      for (uint lane = 0; lane < step; lane++) offered[lane] += offered[lane + step];
    }
    reduced[0] = offered[0];
    reduced[1][0] = top;
  }
}

// Binding. Argument i goes to parameter i, as in torch, which checks none of what is checked here.

template <typename T>
void check(size_t i) {
  using Plain = std::remove_cv_t<std::remove_reference_t<T>>;
  if constexpr (std::is_pointer_v<T>) {
    require(i < bound.size() && bound[i].kind == BUFFER, "a pointer needs a tensor");
    bound[i].writable = !std::is_const_v<std::remove_pointer_t<T>>;
  } else if constexpr (std::is_reference_v<T>) {
    static_assert(std::is_same_v<Plain, long> || std::is_same_v<Plain, float>, "torch binds int64 and float32");
    require(i < bound.size() && bound[i].kind == (std::is_same_v<Plain, long> ? INT64 : FLOAT32), "wrong scalar type");
  } else {
    require(i >= bound.size(), "too many arguments");
  }
}

template <typename T>
T value(char* const* bytes, size_t i) {
  if constexpr (std::is_pointer_v<T>) return reinterpret_cast<T>(bytes[i]);
  else if constexpr (std::is_reference_v<T>) return *reinterpret_cast<std::remove_reference_t<T>*>(bytes[i]);
  else if constexpr (std::is_same_v<T, uint3>) return {first_position.x + current_lane, first_position.y, first_position.z};
  else return current_lane;
}

char* addresses[31];  // Metal has so many buffer slots

template <typename... T, size_t... I>
void bind_indexed(void (*function)(T...), std::index_sequence<I...>) {
  (check<T>(I), ...);
  current_kernel = [function] { function(value<T>(addresses, I)...); };
}

template <typename... T>
void bind(void (*function)(T...)) {
  bind_indexed(function, std::index_sequence_for<T...>{});
}

void receive(void* into, size_t size) { require(fread(into, 1, size, stdin) == size, "the launch is cut short"); }

void receive_arguments() {
  require(launch.arguments <= 31, "too many buffers");
  bound.resize(launch.arguments);
  for (size_t i = 0; i < bound.size(); i++) {
    receive(static_cast<Argument*>(&bound[i]), sizeof(Argument));
    char* allocation = static_cast<char*>(malloc(bound[i].misalignment + bound[i].size));
    ASAN_POISON_MEMORY_REGION(allocation, bound[i].misalignment);
    addresses[i] = bound[i].bytes = allocation + bound[i].misalignment;
    bound[i].writable = false;
    receive(bound[i].bytes, bound[i].size);
  }
}

// Backwards, because a GPU promises no order.
void run_grid() {
  require(launch.group[0] % LANES == 0 && launch.group[1] == 1 && launch.group[2] == 1, "groups must lie along x");
  require(launch.group[0] <= 256, "a kernel with many registers may not get a larger group");
  require(launch.threads[0] % launch.group[0] == 0, "the last group is not whole");
  for (int64_t z = launch.threads[2]; z-- > 0;) {
    for (int64_t y = launch.threads[1]; y-- > 0;) {
      for (int64_t x = launch.threads[0] / LANES; x-- > 0;) {
        first_position = {uint(x * LANES), uint(y), uint(z)};
        run_simdgroup();
      }
    }
  }
}

void reply() {
  int64_t written = 0;
  for (size_t i = 0; i < bound.size(); i++) written |= int64_t(bound[i].writable) << i;
  fwrite(&written, sizeof written, 1, stdout);
  for (const Bound& argument : bound) {
    if (argument.writable) fwrite(argument.bytes, 1, argument.size, stdout);
    free(argument.bytes - argument.misalignment);
  }
  fflush(stdout);
}

}  // namespace

const float4* across_lanes(float4 value) {
  offered[current_lane] = value;
  waiting++;
  next_lane();
  return reduced;
}

// ASan's check for use after return keeps frames on a stack of its own, which knows nothing of fibers.
extern "C" const char* __asan_default_options() { return "detect_stack_use_after_return=0:detect_leaks=0:quarantine_size_mb=8"; }

int main() {
#define KERNEL(name) {#name, [] { bind(name); }},
  const std::map<std::string, void (*)()> kernels = {
#include "kernels.inc"
  };
  for (uint lane = 0; lane < LANES; lane++) {
    void** frame = &stacks[lane][STACK_WORDS - FRAME_WORDS];
    frame[RETURN_WORD] = reinterpret_cast<void*>(lane_main);
    fibers[lane] = frame;
  }
  while (fread(&launch, sizeof launch, 1, stdin) == 1) {
    receive_arguments();
    kernels.at(launch.name)();
    run_grid();
    reply();
  }
}
