//! Time to steer against application size.

use std::path::Path;

use plotters::prelude::*;

/// Times are in milliseconds.
pub struct Point {
    pub members: u32,
    pub floor: f64,
    pub ours: f64,
    pub baseline: f64,
}

pub fn draw(path: &Path, points: &[Point]) {
    let area = SVGBackend::new(path, (720, 400)).into_drawing_area();
    area.fill(&WHITE).unwrap();
    let mut builder = ChartBuilder::on(&area);
    builder
        .caption("Time to steer a new pod", ("sans-serif", 22))
        .margin(16)
        .x_label_area_size(44)
        .y_label_area_size(64);
    let mut chart = builder.build_cartesian_2d((8.0..4000.0).log_scale(), (10.0..30_000.0).log_scale()).unwrap();
    let whole = |value: &f64| format!("{value:.0}");
    let mut mesh = chart.configure_mesh();
    mesh.x_desc("Members of the application").y_desc("Milliseconds").label_style(("sans-serif", 15));
    mesh.x_label_formatter(&whole).y_label_formatter(&whole).light_line_style(WHITE).draw().unwrap();
    type Series = (&'static str, ShapeStyle, fn(&Point) -> f64);
    let series: [Series; 3] = [
        ("Baseline: upstream's method", RGBColor(213, 94, 0).stroke_width(2), |point| point.baseline),
        ("sdewan-sync", RGBColor(86, 180, 233).stroke_width(6), |point| point.ours),
        ("Floor: one POST", BLACK.stroke_width(1), |point| point.floor),
    ];
    for (name, style, value) in series {
        let line =
            LineSeries::new(points.iter().map(|point| (f64::from(point.members), value(point))), style).point_size(3);
        chart
            .draw_series(line)
            .unwrap()
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 15))
        .background_style(WHITE)
        .draw()
        .unwrap();
}
