//! Which servers get the jobs that could run on any.

use itertools::Itertools;

use crate::engine::Prospect;

/// How many of `count` jobs each server gets.
///
/// The jobs take the earliest starts that are known. Any more are dealt out in proportion to those, since that is where
/// there is room. If no start is known, they go where the least is asked of each GPU.
pub fn divide(count: usize, prospects: &[Prospect]) -> Vec<usize> {
    let mut shares = vec![0; prospects.len()];
    let starts = prospects.iter().enumerate().flat_map(|(server, prospect)| {
        // Among starts in the same second, the server with the most room left goes first.
        let soonest = prospect.waits.iter().map(|wait| wait.0 / 1000).sorted().dedup_with_count();
        let idle = prospect.gpus.saturating_sub(prospect.demand);
        soonest.flat_map(move |(room, second)| {
            (0..room).map(move |taken| (second, std::cmp::Reverse(room.max(idle) - taken), server))
        })
    });
    for (.., server) in starts.sorted().take(count) {
        shares[server] += 1;
    }
    let known = shares.clone();
    let has_any_room = known.iter().any(|room| *room > 0);
    for _ in known.iter().sum()..count {
        let load = |server: &usize| match has_any_room {
            true => (shares[*server] + 1) as f64 / known[*server] as f64,
            false => {
                (prospects[*server].demand + shares[*server] + 1) as f64 / prospects[*server].gpus as f64
            }
        };
        if let Some(server) = (0..prospects.len()).min_by(|one, other| load(one).total_cmp(&load(other))) {
            shares[server] += 1;
        }
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::Millis;

    fn server(waits: &[u64], gpus: usize, demand: usize) -> Prospect {
        Prospect { waits: waits.iter().copied().map(Millis::seconds).collect(), gpus, demand }
    }

    #[test]
    fn a_job_goes_where_it_starts_soonest_and_among_equals_to_the_emptiest() {
        assert_eq!(divide(1, &[server(&[], 8, 8), server(&[600], 8, 8), server(&[60], 1, 1)]), [0, 0, 1]);
        assert_eq!(divide(1, &[server(&[0], 8, 7), server(&[0], 4, 0)]), [0, 1]);
    }

    #[test]
    fn a_sweep_is_divided_by_room_and_none_is_stranded_on_a_full_server() {
        assert_eq!(divide(9, &[server(&[0, 0], 2, 0), server(&[0], 8, 7), server(&[], 8, 8)]), [6, 3, 0]);
        assert_eq!(
            divide(4, &[server(&[0, 60, 120, 180], 1, 0), server(&[100, 160, 220, 280], 1, 1)]),
            [3, 1]
        );
    }

    #[test]
    fn with_no_start_in_sight_the_backlog_decides() {
        assert_eq!(divide(7, &[server(&[], 2, 6), server(&[], 4, 5), server(&[], 0, 0)]), [0, 7, 0]);
        assert_eq!(divide(12, &[server(&[], 2, 2), server(&[], 4, 4)]), [4, 8]);
    }
}
