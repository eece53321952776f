use super::*;

/// The next three due times after `start`, in UTC and without the year.
fn next(line: &str, zone: &str, start: &str) -> String {
    let schedule = Schedule::parse(line, zone).unwrap();
    let start = format!("2026-{start}:00Z").parse().unwrap();
    let times = std::iter::successors(Some(start), |&time| schedule.next_after(time));
    times.skip(1).take(3).map(|time| time.format("%m-%dT%H:%M")).join(" ")
}

/// The next three due dates from 1 March 2026, a Sunday.
fn days(line: &str) -> String {
    next(line, "UTC", "02-28T23:59").replace("T00:00", "")
}

#[test]
fn weekdays_count_as_in_unix() {
    for line in ["0 0 * * 0", "0 0 * * 7", "0 0 * * SUN", "@weekly"] {
        assert_eq!(days(line), "03-01 03-08 03-15", "{line}");
    }
    assert_eq!(days("0 0 * * 1-5"), "03-02 03-03 03-04");
    assert_eq!(days("0 0 * * 6-7"), "03-01 03-07 03-08");
    assert_eq!(days("0 0 * * sat-sun"), "03-01 03-07 03-08");
    assert_eq!(days("0 0 * * */3"), "03-01 03-04 03-07");
    assert_eq!(days("0 0 * * tue,5"), "03-03 03-06 03-10");
}

#[test]
fn either_day_field_suffices_unless_one_starts_with_a_star() {
    assert_eq!(days("0 0 10 * fri"), "03-06 03-10 03-13");
    assert_eq!(days("0 0 */2 * fri"), "03-13 03-27 04-03");
    assert_eq!(days("0 0 10 * *"), "03-10 04-10 05-10");
}

#[test]
fn names_and_impossible_dates() {
    assert_eq!(days("@daily"), "03-01 03-02 03-03");
    assert_eq!(days("@monthly"), "03-01 04-01 05-01");
    assert_eq!(days("0 0 1 jan,jul *"), "07-01 01-01 07-01");
    assert_eq!(days("0 0 30 2 *"), "");
}

#[test]
fn six_fields_start_with_seconds() {
    let schedule = Schedule::parse("*/2 * * * * *", "UTC").unwrap();
    for (after, due) in [(0, 2_000), (1_999, 2_000), (2_001, 4_000)] {
        let time = DateTime::from_timestamp_millis;
        assert_eq!(schedule.next_after(time(after).unwrap()), time(due));
    }
}

#[test]
fn a_skipped_time_fires_once_as_the_clocks_jump() {
    assert_eq!(next("30 2 * * *", "Europe/Berlin", "03-28T00:00"), "03-28T01:30 03-29T01:00 03-30T00:30");
    assert_eq!(next("*/30 * * * *", "Europe/Berlin", "03-29T00:00"), "03-29T00:30 03-29T01:00 03-29T01:30");
}

#[test]
fn a_repeated_time_fires_once_but_an_interval_goes_on() {
    assert_eq!(next("30 2 * * *", "Europe/Berlin", "10-24T00:00"), "10-24T00:30 10-25T00:30 10-26T01:30");
    assert_eq!(next("30 2 * * *", "Europe/Berlin", "10-25T01:10"), "10-26T01:30 10-27T01:30 10-28T01:30");
    assert_eq!(next("*/30 * * * *", "Europe/Berlin", "10-25T00:10"), "10-25T00:30 10-25T01:00 10-25T01:30");
    assert_eq!(next("@hourly", "Europe/Berlin", "10-24T23:30"), "10-25T00:00 10-25T01:00 10-25T02:00");
}

#[test]
fn a_bad_line_or_zone_is_refused_with_the_reason() {
    for (line, zone, reason) in [
        ("0 2 * *", "UTC", "five fields"),
        ("@reboot", "UTC", "five fields"),
        ("61 2 * * *", "UTC", "minutes"),
        ("0 2 * * 8", "UTC", "day of the week"),
        ("0 2 * * */0", "UTC", "day of the week"),
        ("*/0 2 * * *", "UTC", "not a schedule"),
        ("0 two * * *", "UTC", "not a schedule"),
        ("0 2 * * *", "Berlin", "time zone"),
    ] {
        let error = Schedule::parse(line, zone).unwrap_err();
        assert!(error.message.contains(reason), "{error}");
    }
}
