// Declares the ops of every cell.
#include "cells/all.h"
#include "ops/recurrent.h"

namespace torch_ext {
namespace {

#define TE_DECLARE(Cell) RecurrentOp<Cell>::declare(),
const bool kCellsDeclared[] = {TE_FOR_EACH_CELL(TE_DECLARE)};

}  // namespace
}  // namespace torch_ext
