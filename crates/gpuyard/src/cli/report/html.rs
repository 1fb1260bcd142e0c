//! A report as one page, with no script and nothing to fetch.

use gpuyard_core::phases::timeline::{Lane, Stretch};
use gpuyard_core::phases::{ByPhase, Report, Verdict, WorkloadPhase, percent, short_name};
use gpuyard_core::text::printable;

use super::text::{self, duration};

/// About a dozen steps.
const SPANS_SHOWN: usize = 56;
const MOST_LANES: usize = 16;

pub fn escaped(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

pub fn page(title: &str, report: &Report, lanes: &[Lane]) -> String {
    let mood = match report.verdict {
        Verdict::Healthy => "healthy",
        Verdict::Unknown => "",
        _ => "alarm",
    };
    let (title, lanes) = (escaped(title), &lanes[..lanes.len().min(MOST_LANES)]);
    let advice = report
        .advice
        .as_ref()
        .map(|advice| format!("<p class=faint>{}.</p>", escaped(advice)))
        .unwrap_or_default();
    let allocator = report.allocator().map(|figures| format!("GPU memory: {}", text::allocator(&figures)));
    let evaluation = report.evaluation_phases.as_ref().map(text::evaluation);
    let notes: String = evaluation
        .iter()
        .chain(&allocator)
        .chain(&report.notes)
        .map(|note| format!("<li>{}.</li>", escaped(note)))
        .collect();
    format!(
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content=\"width=device-width\">\n\
         <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <title>{title}</title><style>{style}</style>\n<h1>{title}</h1><p class=faint>{headline}, from {source}</p>\n\
         <div class=\"verdict {mood}\"><p><strong>{verdict}</strong></p><p>{evidence}.</p>{advice}</div>\n\
         {bars}\n{overview}\n{detail}\n<ul class=faint>{notes}</ul></html>",
        style = include_str!("page.css"),
        headline = text::headline(report),
        source = text::source(report),
        verdict = report.verdict,
        evidence = escaped(&report.evidence),
        bars = bars(report),
        overview = overview(lanes).unwrap_or_default(),
        detail = detail(lanes).unwrap_or_default(),
    )
}

fn bars(report: &Report) -> String {
    let key = |phase| {
        format!(
            "<span><i class={0}></i>{0} <span class=faint>{1}</span></span>",
            short_name(phase),
            duration(report.phases[phase])
        )
    };
    let bar = |(name, times): (String, ByPhase)| {
        let shares = times.shares().unwrap_or_default();
        let part = |phase| {
            let (kind, share) = (short_name(phase), percent(shares[phase]));
            let label = if shares[phase] >= 0.06 { &share } else { "" };
            format!(
                "<span class={kind} style=\"width:{:.2}%\" title=\"{phase}: {share}\">{label}</span>",
                shares[phase] * 100.0
            )
        };
        format!("<span>{name}</span><div class=bar>{}</div>", WorkloadPhase::ALL.map(part).concat())
    };
    let (legend, rows) =
        (WorkloadPhase::ALL.map(key).concat(), text::sides(report).map(bar).collect::<String>());
    let idle = report
        .gpu_phases
        .map_or("", |_| "<p class=faint>On a GPU, data is the time for which it was idle.</p>");
    format!(
        "<h2>Where the time went</h2><div class=legend>{legend}</div><div class=lanes id=shares>{rows}</div>{idle}"
    )
}

/// A part of a lane: from and to in seconds, and its top and height from 0 to 1.
struct Block([f64; 4], WorkloadPhase, String);

fn chart(
    id: &str,
    heading: &str,
    lanes: &[Lane],
    (from, to): (f64, f64),
    blocks: impl Fn(&Lane) -> Vec<Block>,
) -> String {
    let x = |time: f64| ((time - from) / (to - from)).clamp(0.0, 1.0) * 1000.0;
    let rectangle = |Block([start, end, top, height], phase, tip): Block| {
        let (kind, left, width) = (short_name(phase), x(start), x(end) - x(start));
        format!(
            "<rect class={kind} x={left:.2} width={width:.2} y={top:.3} height={height:.3}><title>{tip}</title></rect>"
        )
    };
    let row = |lane: &Lane| {
        let name = if lanes.len() > 1 { format!("rank {}", lane.rank) } else { "host".to_owned() };
        let rectangles: String = blocks(lane).into_iter().map(rectangle).collect();
        format!(
            "<span>{name}</span><svg role=img aria-label=\"{name}\" viewBox=\"0 0 1000 1\" preserveAspectRatio=none>{rectangles}</svg>"
        )
    };
    let ticks: String = (0..=4)
        .map(|tick| format!("<span>{}</span>", duration((to - from) * f64::from(tick) / 4.0)))
        .collect();
    format!(
        "<h2>{heading}</h2><div class=lanes id={id}>{}<div class=axis>{ticks}</div></div>",
        lanes.iter().map(row).collect::<String>()
    )
}

fn overview(lanes: &[Lane]) -> Option<String> {
    let end = lanes
        .iter()
        .flat_map(|lane| &lane.overview)
        .map(|stretch| stretch.end)
        .reduce(f64::max)
        .filter(|end| *end > 0.0)?;
    let stack = |Stretch { start, end, steps, shares }: &Stretch| {
        let (mut top, tip) = (1.0, format!("{steps} steps: {}", text::breakdown(shares)));
        WorkloadPhase::ALL.map(|phase| {
            top -= shares[phase];
            Block([*start, *end, top, shares[phase]], phase, tip.clone())
        })
    };
    Some(chart("overview", "The whole run", lanes, (0.0, end), |lane| {
        lane.overview.iter().flat_map(stack).filter(|block| block.0[3] > 0.0).collect()
    }))
}

fn detail(lanes: &[Lane]) -> Option<String> {
    let shown = lanes.first()?.spans.rchunks(SPANS_SHOWN).next()?;
    let (from, to) = (shown.first()?.start, shown.last()?.end);
    let blocks = |lane: &Lane| {
        let inside = lane.spans.iter().filter(|span| span.end > from && span.start < to);
        let tip = |phase, waits, time| {
            format!("{phase}{}: {}", if waits { ", waiting for the GPU" } else { "" }, duration(time))
        };
        inside
            .map(|span| {
                Block(
                    [span.start, span.end, 0.0, 1.0],
                    span.phase,
                    tip(span.phase, span.waits_for_gpu, span.end - span.start),
                )
            })
            .collect()
    };
    (to > from).then(|| chart("detail", "The last steps", lanes, (from, to), blocks))
}
