#include <cmath>
#include <stdexcept>
#include <string>
#include <vector>

#include "step.h"

namespace robfast {

void check_commands(const Command* commands, size_t count, Extent extent) {
  if (extent.planes <= size_t(Plane::SHELF))
    throw std::invalid_argument("the state has too few planes; make it with new_state");
  if (extent.planes > 1 << 16 || extent.slots > 1 << 26 || extent.length > size_t(1) << 31)
    throw std::invalid_argument("the state is too large");
  const size_t shelf_rows = (extent.planes - size_t(Plane::SHELF)) * extent.slots;
  std::vector<bool> taken(extent.slots);
  enum Use : char { UNUSED, READ, WRITTEN };
  std::vector<Use> uses(shelf_rows);
  for (size_t i = 0; i < count; ++i) {
    const Command& c = commands[i];
    const auto require = [i](bool holds, const char* what) {
      if (!holds) throw std::invalid_argument("command " + std::to_string(i) + ": " + what);
    };
    const auto below = [](int32_t index, size_t end) { return index >= 0 && size_t(index) < end; };
    require(below(c.slot, extent.slots) && below(c.seat, extent.slots), "no such slot or seat");
    require(!taken[c.slot], "its slot already has a command");
    taken[c.slot] = true;
    require(below(c.move, size_t(Move::COUNT)), "no such move");
    require(below(c.rule, size_t(Rule::COUNT)), "no such rule");
    require(below(c.norm, size_t(Norm::COUNT)), "no such norm");
    require(below(c.flags, size_t(bit(Flag::COUNT))), "no such flag");
    require(c.seats == 0 || c.seat < c.seats, "its seat is not among its `seats`");
    const size_t sample_slots = c.seats ? c.seats : extent.slots;
    const size_t shelves = shelf_rows / sample_slots;
    require(below(c.shelf, shelves) && below(c.origin, shelves), "no such shelf");
    const auto use = [&](int32_t shelf, Use how) {
      Use& before = uses[shelf * sample_slots + c.seat];
      require(before == UNUSED || (before == READ && how == READ),
              "a shelf is saved to while it is in use");
      before = how;
    };
    if (c.has(Flag::SAVE)) use(c.shelf, WRITTEN);
    if (c.has(Flag::RESTORE)) use(c.shelf, READ);
    if (Move(c.move) == Move::SHELF) use(c.origin, READ);
    require(!takes_a_gradient(Move(c.move)) || below(c.row, extent.gradient_rows),
            "no such gradient row");
    require(c.eps >= 0 && c.radius >= 0 && c.shrink >= 0 && c.shrink <= c.radius,
            "eps and radius must be at least 0, and shrink between 0 and radius");
    require(c.height > 0 && c.width > 0 && extent.length > 0 &&
                extent.length % (size_t(c.height) * c.width) == 0,
            "a row is not a whole number of channels of this height and width");
    require(c.top >= 0 && c.bottom <= c.height && c.left >= 0 && c.right <= c.width,
            "the window is outside the image");
    require(c.emptied_top >= 0 && c.emptied_top <= c.height && c.emptied_left >= 0 &&
                c.emptied_left <= c.width && c.top <= c.height && c.left <= c.width &&
                c.bottom >= 0 && c.right >= 0,
            "the window is outside the image");
    require(c.support >= 0, "the support is negative");
    require(c.low <= c.high, "low is above high");
    require(std::isfinite(c.size + c.eps + c.radius + c.low + c.high + c.inertia + c.noise),
            "a size or a bound is not finite");
  }
}

}  // namespace robfast
