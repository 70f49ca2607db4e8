// The cells that every backend compiles its time loops for.
#pragma once

#include "cells/gru.h"
#include "cells/lstm.h"

#define TE_FOR_EACH_CELL(apply) \
  apply(Gru<float>) apply(Gru<double>) apply(Lstm<float>) apply(Lstm<double>)
