// The command table: what the scheduler tells the step kernel to do with each run slot.
// Python and Triton read this layout from the extension, so it is defined here alone.
#pragma once

#include <cstdint>

namespace robfast {

// The state is float32 [plane, run slot, element]. A shelf stores a best point, for the sample's
// later runs to start from. Shelves come last, one after another. They and CLEAN belong to a
// sample, not to a run, and are indexed by the sample slot, which a command calls `seat`.
#define ROBFAST_PLANES(X) \
  X(CLEAN)          /* the centre of the ball */ \
  X(POINT)          /* the iterate, which may be outside the ball while it is relaxed */ \
  X(PROBE)          /* a point in the ball that waits for a forward pass */ \
  X(FOUND)          /* a candidate that waits for verification */ \
  X(TRAIL)          /* the point that the last step started from */ \
  X(GRADIENT)       /* the last step's gradient */ \
  X(DIRECTION)      /* the last step's direction, before the sign */ \
  X(BEST_GRADIENT)  /* the same two at the best point */ \
  X(BEST_DIRECTION) \
  X(SHELF)

#define ROBFAST_NORMS(X) X(LINF) X(L2) X(L1)

// The moves from CLEAN to SHELF start a run. They are described in LINF. In the other norms CENTRE
// is CLEAN, the three random starts are one, and kernels/README.md has the rest.
#define ROBFAST_MOVES(X) \
  X(STAY) \
  X(ASCEND) \
  X(SQUARE)    /* PROBE = the iterate, with one window changed at random */ \
  X(CLEAN)     /* the clean image */ \
  X(CENTRE)    /* the centre of the feasible box */ \
  X(BALL)      /* uniform in the ball, then clipped to the pixel range */ \
  X(BOX)       /* uniform in the feasible box */ \
  X(SURFACE)   /* BALL, with the noise stretched until one pixel is at eps */ \
  X(STRIPES)   /* each column of each channel at a random end of its range */ \
  X(SHELF)     /* the point on shelf `origin` */ \
  X(LINEARISE) /* GRADIENT = the w for which the loss is 0 after any move d with <w, d> = 1 */ \
  X(BOUNDARY)  /* LINEARISE, then FAB's step onto that plane; PROBE = the new iterate */ \
  X(SHRINK)    /* multiply the iterate's change by `size` */

// PLAIN has beta = 0 and MOMENTUM has beta = beta_scale; the rest are conjugate-gradient rules.
#define ROBFAST_RULES(X) X(PLAIN) X(MOMENTUM) X(HS) X(FR) X(PR) X(DY) X(HZ) X(DL) X(LS)

// Bit numbers, in the order in which they act.
#define ROBFAST_FLAGS(X) \
  X(FROM_PROBE)  /* KEEP and SAVE copy the probe, not the iterate */ \
  X(KEEP)        /* copy the point to FOUND */ \
  X(SAVE)        /* copy the point to shelf `shelf` */ \
  X(ACCEPT)      /* before a SQUARE move, the probe becomes the iterate */ \
  X(SNAPSHOT)    /* write BEST_GRADIENT and BEST_DIRECTION */ \
  X(RESTORE)     /* step from shelf `shelf` with those two, in place of the current ones */ \
  X(REMEMBER)    /* write GRADIENT and DIRECTION */ \
  X(TRAIL)       /* write TRAIL */ \
  X(PROBE)       /* write the new point, clipped to eps, to PROBE (not SQUARE's or FAB's) */ \
  X(NEAREST)     /* LINEARISE keeps the plane in GRADIENT if that is the nearer */ \
  X(SPARSE)      /* in L1, only the `support` pixels with the largest direction move */ \
  X(TURN)        /* Square's two lobes lie side by side, not one above the other */ \
  X(SLOPE)       /* measure SLOPE */

// What a step reports: beta, <gradient, new point - old point>, and the cosine between this
// gradient and the last (0 under the PLAIN rule).
#define ROBFAST_STATS(X) X(BETA) X(GAIN) X(COSINE)

// Further columns, for the scheduler alone. Of the new point's change from the clean image: its dot
// product with the gradient; its nonzero pixels, after a SPARSE step; its norm, after BOUNDARY.
#define ROBFAST_MEASURES(X) X(SLOPE) X(SUPPORT) X(LENGTH)

#define ROBFAST_COMMAND_FIELDS(X) \
  X(int32_t, slot)       /* the run slot */ \
  X(int32_t, seat)       /* the sample slot */ \
  X(int32_t, row)        /* of the gradient batch */ \
  X(int32_t, move) \
  X(int32_t, flags) \
  X(int32_t, rule) \
  X(int32_t, shelf) \
  X(int32_t, origin) \
  X(int32_t, seats)      /* sample slots, and so rows in a shelf; 0 for a whole plane */ \
  X(int32_t, sample)     /* these three are the noise's Philox counter */ \
  X(int32_t, run) \
  X(int32_t, step) \
  X(int32_t, height)     /* of a channel; only SQUARE and STRIPES see a row as an image */ \
  X(int32_t, width) \
  X(int32_t, top)        /* SQUARE's window, with bottom and right just outside it */ \
  X(int32_t, bottom) \
  X(int32_t, left) \
  X(int32_t, right) \
  X(float, size) \
  X(float, radius)       /* of this step's ball */ \
  X(float, eps) \
  X(float, low)          /* the pixel range */ \
  X(float, high) \
  X(float, beta_scale)   /* beta = max(beta_scale * rule, beta_floor) */ \
  X(float, beta_floor) \
  X(float, inertia)      /* APGD's 1 - a */ \
  X(float, shrink)       /* if there is noise, the point is first clipped to radius - shrink */ \
  X(float, noise)        /* added after the step, up to this size, then clipped to radius */ \
  X(int32_t, norm) \
  X(int32_t, support)    /* 0 stands for two thirds of the iterate's own; or a patch's place */ \
  X(int32_t, emptied_top)   /* SQUARE's second window, of the same size, in L2 and L1 */ \
  X(int32_t, emptied_left) \
  X(float, loss)         /* at the iterate, for LINEARISE */

#define ROBFAST_NAME(name) name,
enum class Plane { ROBFAST_PLANES(ROBFAST_NAME) };
enum class Norm { ROBFAST_NORMS(ROBFAST_NAME) COUNT };
enum class Move { ROBFAST_MOVES(ROBFAST_NAME) COUNT };
enum class Rule { ROBFAST_RULES(ROBFAST_NAME) COUNT };
enum class Flag { ROBFAST_FLAGS(ROBFAST_NAME) COUNT };
enum class Stat { ROBFAST_STATS(ROBFAST_NAME) COUNT };
enum class Measure { ROBFAST_MEASURES(ROBFAST_NAME) COUNT };
#undef ROBFAST_NAME

constexpr int COLUMNS = int(Stat::COUNT) + int(Measure::COUNT);
constexpr int column(Stat stat) { return int(stat); }
constexpr int column(Measure measure) { return int(Stat::COUNT) + int(measure); }

constexpr bool starts_a_run(Move move) { return move >= Move::CLEAN && move <= Move::SHELF; }
constexpr bool takes_a_gradient(Move move) {
  return move == Move::ASCEND || move == Move::LINEARISE || move == Move::BOUNDARY;
}

constexpr int32_t bit(Flag flag) { return 1 << int(flag); }

struct Command {
#define ROBFAST_FIELD(type, name) type name;
  ROBFAST_COMMAND_FIELDS(ROBFAST_FIELD)
#undef ROBFAST_FIELD

  bool has(Flag flag) const { return flags & bit(flag); }
  void set(Flag flag, bool on = true) { flags |= on ? bit(flag) : 0; }
};

}  // namespace robfast
