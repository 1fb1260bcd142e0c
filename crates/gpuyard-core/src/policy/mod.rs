//! The rules that the engine decides by. Each stands here once, as a function of plain values.

pub mod access;
pub mod admission;
pub mod adoption;
pub mod amendment;
pub mod division;
pub mod enforcement;
pub mod fair_share;
pub mod limits;
pub mod outcome;
pub mod reserving;
pub mod sizing;
pub mod stall;
