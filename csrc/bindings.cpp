// Arrays are bound with noconvert: a converted array would be a copy, and updates would be lost.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "scheduler/scheduler.h"
#include "step/step.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace robfast;

namespace robfast {
void bind_network(nb::module_& m);
void bind_slopes(nb::module_& m);
}

namespace {

template <typename T, typename Shape>
using Array = nb::ndarray<T, Shape, nb::c_contig, nb::device::cpu>;

constexpr size_t COMMAND_WORDS = sizeof(Command) / sizeof(int32_t);
using Commands = Array<const int32_t, nb::shape<-1, COMMAND_WORDS>>;
using Stats = Array<float, nb::shape<-1, COLUMNS>>;

const Command* as_commands(const Commands& table) {
  return reinterpret_cast<const Command*>(table.data());
}

template <typename Word, typename T>
nb::ndarray<nb::numpy, Word> to_numpy(std::vector<T> values, size_t rows, size_t columns) {
  auto* owned = new std::vector<T>(std::move(values));
  owned->reserve(1);  // an empty array still needs an address
  nb::capsule owner(owned, [](void* p) noexcept { delete static_cast<std::vector<T>*>(p); });
  return {reinterpret_cast<Word*>(owned->data()), {rows, columns}, owner};
}

auto to_table(std::vector<Command> commands) {
  const size_t rows = commands.size();
  return to_numpy<int32_t>(std::move(commands), rows, COMMAND_WORDS);
}

void bind_layout(nb::module_& m) {
#define VALUE(name) e.value(#name, Enum::name);
#define BIND_ENUM(Type, LIST)                                   \
  {                                                             \
    using Enum = Type;                                          \
    nb::enum_<Enum> e(m, #Type, nb::is_arithmetic());           \
    LIST(VALUE)                                                 \
  }
#define JUDGES(X) X(NONE) X(MARGIN) X(TARGET)
#define BOUNDARIES(X) X(NONE) X(TARGET) X(NEAREST)
#define BATCH_KINDS(X) X(GRADIENT) X(FORWARD) X(EXACT_GRADIENT) X(EXACT_FORWARD) X(VERIFY)
  BIND_ENUM(Plane, ROBFAST_PLANES)
  BIND_ENUM(Norm, ROBFAST_NORMS)
  BIND_ENUM(Move, ROBFAST_MOVES)
  BIND_ENUM(Rule, ROBFAST_RULES)
  BIND_ENUM(Stat, ROBFAST_STATS)
  BIND_ENUM(Measure, ROBFAST_MEASURES)
  BIND_ENUM(Boundary, BOUNDARIES)
  BIND_ENUM(Judge, JUDGES)
  BIND_ENUM(BatchKind, BATCH_KINDS)

  enum class FlagMask : int32_t {};
  nb::enum_<FlagMask> flags(m, "Flag", nb::is_arithmetic(), nb::is_flag());
#define MASK(name) flags.value(#name, FlagMask(bit(Flag::name)));
  ROBFAST_FLAGS(MASK)

  nb::list fields;
#define FIELD(type, name) \
  fields.append(nb::make_tuple(#name, std::is_same_v<type, float> ? "float32" : "int32"));
  ROBFAST_COMMAND_FIELDS(FIELD)
  m.attr("COMMAND_FIELDS") = fields;
}

void bind_step(nb::module_& m) {
  m.def(
      "check_commands",
      [](Commands table, size_t planes, size_t slots, size_t length, size_t rows) {
        check_commands(as_commands(table), table.shape(0), {planes, slots, length, rows});
      },
      "commands"_a.noconvert(), "planes"_a, "slots"_a, "length"_a, "gradient_rows"_a);
  m.def(
      "step",
      [](Array<float, nb::ndim<3>> state, Array<const float, nb::ndim<2>> gradient, Commands table,
         uint64_t seed, int threads, Stats stats) {
        const Extent extent{state.shape(0), state.shape(1), state.shape(2), gradient.shape(0)};
        if (gradient.shape(1) != extent.length || stats.shape(0) != table.shape(0) || threads < 1 ||
            threads > MOST_THREADS)
          throw std::invalid_argument("the gradient, the stats or the thread count do not fit");
        check_commands(as_commands(table), table.shape(0), extent);
        nb::gil_scoped_release unlocked;
        step(state.data(), gradient.data(), as_commands(table), table.shape(0), extent, seed,
             threads, stats.data());
      },
      "state"_a.noconvert(), "gradient"_a.noconvert(), "commands"_a.noconvert(), "seed"_a,
      "threads"_a, "stats"_a.noconvert());
}

void bind_plan(nb::module_& m) {
  nb::class_<Step>(m, "Step")
      .def(nb::init<float, float, float, float, float, Judge, bool, bool, float, float, float>());
  nb::class_<Switch>(m, "Switch").def(nb::init<float, Rule, float>());
  nb::class_<Plan>(m, "Plan").def(
      "__init__", [](Plan* self, std::vector<Step> steps, Move start, Rule rule, float beta_scale,
                     float beta_floor, float inertia, bool squares, bool exact, Switch later,
                     Boundary boundary, bool sparse, bool quiet) {
        if ((steps.empty() && !squares) || !starts_a_run(start))
          throw std::invalid_argument("a plan needs a start and at least one step");
        for (const Step& s : steps)
          if (!(s.size >= 0 && s.noise >= 0 && s.shrink >= 0 && s.shrink <= s.radius &&
                s.soft >= 0 &&
                std::isfinite(s.size + s.radius + s.noise + s.soft + s.track + s.grow + inertia +
                              later.inertia)))
            throw std::invalid_argument(
                "a step's lengths and width must be finite and at least 0, with shrink <= radius");
        const bool has_checkpoints =
            std::any_of(steps.begin(), steps.end(), [](const Step& s) { return s.checkpoint; });
        const bool tracks = std::any_of(steps.begin(), steps.end(),
                                        [](const Step& s) { return s.track != 0 || s.grow != 0; });
        new (self) Plan{std::move(steps), start, rule, beta_scale, beta_floor, inertia, squares,
                        exact, later, boundary, sparse, quiet, has_checkpoints, tracks};
      });
  nb::class_<Outcome>(m, "Outcome")
      .def_ro("loss", &Outcome::loss)
      .def_ro("margin", &Outcome::margin)
      .def_ro("radius", &Outcome::radius)
      .def_ro("has_promise", &Outcome::has_promise)
      .def_ro("promised", &Outcome::promised)
      .def_ro("delivered", &Outcome::delivered)
      .def_ro("bend", &Outcome::bend)
      .def_ro("logits", &Outcome::logits)
      .def_ro("last_logits", &Outcome::last_logits)
      .def("leaders", [](const Outcome& self, int label) {
        std::vector<int> two;
        for (int c = 0; c < int(self.logits.size()); ++c) {
          if (c == label) continue;
          const auto is_lower = [&](int other) { return self.logits[other] < self.logits[c]; };
          two.insert(std::find_if(two.begin(), two.end(), is_lower), c);
          two.resize(std::min<size_t>(two.size(), 2));
        }
        return two;
      });
}

void bind_scheduler(nb::module_& m) {
  using RunFields = std::tuple<std::shared_ptr<const Plan>, int, int, int, int, float, float, int, nb::handle>;
  nb::class_<Problem>(m, "Problem")
      .def(nb::init<int, int, int, Norm, float, float, float, float, float, uint64_t>(), "classes"_a, "height"_a,
           "width"_a, "norm"_a, "eps"_a, "low"_a, "high"_a, "calibrated"_a, "exact_below"_a, "seed"_a);
  nb::class_<Scheduler>(m, "Scheduler")
      .def(nb::init<int, int, int, Problem>())
      .def(
          "absorb", [](Scheduler& self, Stats stats) { self.absorb(stats.data(), stats.shape(0)); },
          "stats"_a.noconvert())
      .def("admit", &Scheduler::admit)
      .def("begin",
           [](Scheduler& self, int sample_slot, const std::vector<RunFields>& fields) {
             std::vector<Run> runs;
             for (const auto& [plan, loss, target, shelf, origin, beat, radius, place, corner] : fields)
               runs.push_back({plan, loss, target, shelf, origin, beat, radius, place, !corner.is_none()});
             self.begin(sample_slot, std::move(runs));
           })
      .def("start_runs", [](Scheduler& self) { return to_table(self.start_runs()); })
      .def("spare_slots", &Scheduler::spare_slots)
      .def("put_back", &Scheduler::put_back)
      .def("waiting", &Scheduler::waiting)
      .def("select",
           [](Scheduler& self, BatchKind kind, size_t limit, bool shares, bool riders) {
             Batch batch = self.select(kind, limit, shares, riders);
             const size_t n = batch.table.size() / 4;
             return nb::make_tuple(to_numpy<int64_t>(std::move(batch.table), 4, n), batch.losses);
           },
           "kind"_a, "limit"_a, "shares"_a = false, "riders"_a = false)
      .def("widths",
           [](const Scheduler& self) {
             std::vector<float> widths = self.widths();
             const size_t n = widths.size();
             return to_numpy<float>(std::move(widths), n, 1);
           })
      .def(
          "observe",
          [](Scheduler& self, Array<const float, nb::ndim<2>> logits,
             Array<const float, nb::ndim<1>> losses) {
            if (losses.shape(0) != logits.shape(0))
              throw std::invalid_argument("a loss must give one value per image");
            auto [ended, commands] =
                self.observe(logits.data(), losses.data(), logits.shape(0), logits.shape(1));
            return nb::make_tuple(std::move(ended), to_table(std::move(commands)));
          },
          "logits"_a.noconvert(), "losses"_a.noconvert())
      .def(
          "resume",
          [](Scheduler& self, Array<const bool, nb::ndim<1>> settled, bool go_on) {
            return self.resume(settled.data(), settled.shape(0), go_on);
          },
          "settled"_a.noconvert(), "go_on"_a = false)
      .def("best_loss", &Scheduler::best_loss)
      .def("counts", &Scheduler::counts);
}

}  // namespace

NB_MODULE(_core, m) {
  // Attacks keep their compiled plans until the interpreter exits, which is no leak.
  nb::set_leak_warnings(false);
  bind_layout(m);
  bind_step(m);
  bind_network(m);
  bind_slopes(m);
  bind_plan(m);
  bind_scheduler(m);
}
