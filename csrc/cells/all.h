// The cells. Each gets its ops, and its time loops on every backend.
#pragma once

#include "cells/gru.h"
#include "cells/lstm.h"
#include "cells/rnn.h"

#define TE_FOR_EACH_CELL(apply) apply(Gru) apply(Lstm) apply(Rnn)
