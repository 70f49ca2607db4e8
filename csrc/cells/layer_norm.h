// Layer norm, for any cell whose plan has scalars. The gain and the bias are the cell's to apply.
#pragma once

#include "cells/cell.h"

namespace torch_ext {

constexpr double kBaEpsilon = 1e-5, kNnapiEpsilon = 1e-8;

template <class T>
struct Moments {
  T mean, variance;
};

// The op's option, in which zero stands for the usual value.
template <class T>
T layer_norm_epsilon(double given, double usual) {
  TE_CHECK(given >= 0, "layer_norm_eps must be positive, or zero for the default, got ", given);
  return stays_positive<T>(given > 0 ? given : usual);
}

// Works on kGroups groups of kPerGroup consecutive fields from kFirst on. Those of a group are
// normalised together, and its 1 / deviation is the row's scalar kScalar + group. Only the fields
// in `fields` take part. A driver forms all the statistics of a call in one exchange:
//   row.moments(width, used, term, out)  out[k] for term(u, k), for each k in the set `used`
//   row.means(width, used, term, out)    the same, without the variances
template <int kFirst, int kGroups, int kPerGroup, int kScalar>
struct LayerNorm {
  static constexpr int kCount = kGroups * kPerGroup;
  static_assert(kScalar + kGroups <= kMaxScalars);

  struct InPlace {
    template <class Unit>
    TE_INLINE auto operator()(const Unit& u, int field) const {
      return u[field];
    }
    template <class Unit, class V>
    TE_INLINE void operator()(const Unit& u, int field, V d) const {
      u.set_d(field, d);
    }
  };

  // Sets each field to the normalised value(u, field).
  template <class Units, class T, class Value = InPlace>
  static TE_INLINE void forward(const Units& units, int width, FieldSet fields, T epsilon,
                                const Value& value = {}) {
    const auto term = [&](const auto& u, auto k)
                          TE_LAMBDA { return value(u, Constant<kFirst + decltype(k)::value>{}); };
    units.each_row([&](const auto& row) TE_LAMBDA {
      Moments<T> own[kCount] = {};
      row.moments(width, fields >> kFirst, term, own);
      unroll<kGroups>([&](auto group) TE_LAMBDA {
        const int count = members(fields, group);
        if (count == 0) return;
        // The variance comes from centred values, because E[x^2] - E[x]^2 cancels.
        T mean = 0, variance = 0;
        each_member(fields, group, [&](auto k) TE_LAMBDA { mean += own[k].mean / count; });
        each_member(fields, group, [&](auto k) TE_LAMBDA {
          variance += (own[k].variance + (own[k].mean - mean) * (own[k].mean - mean)) / count;
        });
        const T scale = T(1) / std::sqrt(variance + epsilon);
        row.each(width, [&](const auto& u) TE_LAMBDA {
          each_member(fields, group,
                      [&](auto k) TE_LAMBDA { u.set(kFirst + k, (term(u, k) - mean) * scale); });
        });
        row.set_scalar(kScalar + group, scale);
      });
    });
  }

  // From d_normal(u, field), calls take(u, field, the gradient of what was normalised).
  template <class T, class Units, class DNormal, class Take = InPlace>
  static TE_INLINE void backward(const Units& units, int width, FieldSet fields,
                                 const DNormal& d_normal, const Take& take = {}) {
    // Two sums for each group: of the gradients, and of their products with the values.
    FieldSet used = 0;
    unroll<kGroups>([&](auto group) TE_LAMBDA {
      if (members(fields, group)) used |= field_range(2 * group, 2);
    });
    const auto term = [&](const auto& u, auto index) TE_LAMBDA {
      constexpr int kIndex = decltype(index)::value;
      decltype(u[kFirst]) sum{};
      each_member(fields, Constant<kIndex / 2>{}, [&](auto k) TE_LAMBDA {
        const auto d = d_normal(u, Constant<kFirst + decltype(k)::value>{});
        sum += kIndex % 2 ? d * u[kFirst + k] : d;
      });
      return sum;
    };
    units.each_row([&](const auto& row) TE_LAMBDA {
      T means[2 * kGroups] = {};
      row.means(width, used, term, means);
      unroll<kGroups>([&](auto group) TE_LAMBDA {
        const int count = members(fields, group);
        if (count == 0) return;
        const T mean = means[2 * group] / count, along = means[2 * group + 1] / count;
        row.each(width, [&](const auto& u) TE_LAMBDA {
          const T scale = row.scalar(kScalar + group);
          each_member(fields, group, [&](auto k) TE_LAMBDA {
            const Constant<kFirst + decltype(k)::value> field;
            take(u, field, (d_normal(u, field) - mean - along * u[field]) * scale);
          });
        });
      });
    });
  }

 private:
  // Calls body(k) for each field kFirst + k of a group that takes part.
  template <int kGroup, class Body>
  static TE_INLINE void each_member(FieldSet fields, Constant<kGroup>, const Body& body) {
    unroll<(kGroup + 1) * kPerGroup, kGroup * kPerGroup>([&](auto k) TE_LAMBDA {
      if (contains(fields, kFirst + k)) body(k);
    });
  }

  template <class Group>
  static TE_INLINE int members(FieldSet fields, Group group) {
    int count = 0;
    each_member(fields, group, [&](auto) TE_LAMBDA { ++count; });
    return count;
  }
};

}  // namespace torch_ext
