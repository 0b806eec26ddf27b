//! Allocation against demand, as SVG.

/// Below these the policies all place everything, and their lines coincide.
const DEMAND: (usize, usize) = (60, 130);
const ALLOCATED: (usize, usize) = (60, 100);
const COLOURS: [&str; 3] = ["#0072b2", "#d55e00", "#009e73"];

fn x(demand: usize) -> f64 {
    60.0 + 7.0 * (demand - DEMAND.0) as f64
}

fn y(allocated: f64) -> f64 {
    20.0 + 8.0 * (ALLOCATED.1 as f64 - allocated.max(ALLOCATED.0 as f64))
}

/// Each curve has a name, and the allocated percentage at each whole percent of demand from 0.
pub fn draw(curves: &[(&str, Vec<f64>)]) -> String {
    let (left, right, top, bottom) = (x(DEMAND.0), x(DEMAND.1), y(100.0), y(0.0));
    let text = |x: f64, y: f64, anchor: &str, colour: &str, text: &str| {
        format!(r#"<text x="{x:.0}" y="{y:.0}" text-anchor="{anchor}" fill="{colour}">{text}</text>"#)
    };
    let mut parts = vec![
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 390" font-family="sans-serif" font-size="13">"#
            .to_owned(),
        r#"<rect width="720" height="390" fill="white"/>"#.to_owned(),
        text((left + right) / 2.0, bottom + 40.0, "middle", "black", "GPU asked for so far, % of all GPU"),
        format!(
            r#"<text transform="translate(20 {}) rotate(-90)" text-anchor="middle">GPU allocated, %</text>"#,
            (top + bottom) / 2.0
        ),
    ];
    for demand in (DEMAND.0..=DEMAND.1).step_by(10) {
        parts.push(format!(r#"<path d="M{} {top}V{bottom}" stroke="gainsboro"/>"#, x(demand)));
        parts.push(text(x(demand), bottom + 18.0, "middle", "black", &demand.to_string()));
    }
    for allocated in (ALLOCATED.0..=ALLOCATED.1).step_by(5) {
        let height = y(allocated as f64);
        parts.push(format!(r#"<path d="M{left} {height}H{right}" stroke="gainsboro"/>"#));
        parts.push(text(left - 8.0, height + 4.0, "end", "black", &allocated.to_string()));
    }
    for ((name, curve), colour) in curves.iter().zip(COLOURS.iter().cycle()) {
        let shown = curve.iter().enumerate().take(DEMAND.1 + 1).skip(DEMAND.0);
        let points: Vec<_> = shown.map(|(demand, value)| format!("{},{:.1}", x(demand), y(*value))).collect();
        let points = points.join(" ");
        parts
            .push(format!(r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>"#));
        let last = curve.last().copied().unwrap_or_default();
        parts.push(text(right + 8.0, y(last) + 4.0, "start", colour, &format!("{name} {last:.2}%")));
    }
    parts.join("\n") + "\n</svg>\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_curve_runs_from_the_corner_to_its_last_value() {
        let svg = draw(&[("pack", (0..=130).map(|demand| f64::from(demand).min(95.0)).collect())]);
        assert!(svg.contains(r#"points="60,340.0 67,332.0 "#) && svg.contains(r#" 550,60.0" "#), "{svg}");
        assert!(svg.contains(">pack 95.00%<"));
    }
}
