"""What `make conformance-pypto` finds. It fails if these are out of date."""

# In a kernel on which our simulator gives the values of PyPTO's interpreter.
# fmt: off
CONFIRMED = frozenset((
    "ABS", "ADD", "ADDS", "A_MULACC_B", "A_MUL_B", "BITWISEAND", "BITWISEANDS", "BITWISELEFTSHIFT",
    "BITWISELEFTSHIFTS", "BITWISENOT", "BITWISEOR", "BITWISEORS", "BITWISERIGHTSHIFT",
    "BITWISERIGHTSHIFTS", "BITWISEXOR", "BRCB", "CEIL", "CMP", "CMPS", "COPYSIGN", "COPY_IN",
    "COPY_OUT", "CUM_SUM", "DIV", "DIVS", "EXP", "EXPAND", "EXPM1", "EXTRACT", "EXTRACT_SINGLE",
    "FLOOR", "GATHER", "GATHER_ELEMENT", "GATHER_IN_UB", "GATHER_MASK", "GCD", "GCDS", "HYPOT",
    "INDEX_ADD_UB", "L0C_TO_L1", "L1_TO_BT", "L1_TO_L0A", "L1_TO_L0B", "L1_TO_L0_AT", "L1_TO_L0_BT",
    "LN", "LOGICALAND", "LOGICALNOT", "LRELU", "MAXIMUM", "MAXS", "MINIMUM", "MINS", "MOD", "MODS",
    "MRGSORT", "MUL", "MULS", "ONEHOT", "PAD", "PAIRMAX", "PAIRMIN", "PAIRPROD", "PAIRSUM", "POW",
    "PRELU", "RANGE", "RECIPROCAL", "RELU", "REM", "REMRS", "REMS", "ROUND", "ROWMAXLINE",
    "ROWMAX_SINGLE", "ROWMINLINE", "ROWMIN_SINGLE", "ROWPRODLINE", "ROWPROD_SINGLE", "ROWSUMLINE",
    "ROWSUM_SINGLE", "SBITWISELEFTSHIFT", "SBITWISERIGHTSHIFT", "SCATTER", "SCATTER_ELEMENT",
    "SQRT", "SUB", "SUBS", "TILEDMRGSORT", "TRANSPOSE_MOVEOUT", "TRANSPOSE_VNCHWCONV", "TRUNC",
    "TWOTILEMRGSORT", "VEC_DUP", "WHERE_ST", "WHERE_TS", "WHERE_TT",
))
# fmt: on

DISPUTED = {
    "BITSORT": "a record's index is a u32 in the instruction set, as here, but a float in the"
    " interpreter; what EXTRACT then takes from the records agrees",
    "CAST": "the mode round takes halves away from zero in the instruction set, as here, but to"
    " the even side in the interpreter; rint, floor, ceil and trunc agree",
    "DEQUANTIZE": "the instruction set subtracts the offset and then scales, as here, while"
    " PyPTO's manual adds it, and its interpreter after 0.2.0 subtracts it last",
}
