//! The demo's made-up visitors: they browse, some order, and some of those cancel later.

use chrono::{DateTime, TimeDelta, Timelike, Utc};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

/// SKU, category and price in cents.
const PRODUCTS: [(&str, &str, u32); 8] = [
    ("kettle", "kitchen", 3900),
    ("chef-knife", "kitchen", 7450),
    ("trowel", "garden", 1299),
    ("hose", "garden", 2750),
    ("chisel", "workshop", 1899),
    ("tenon-saw", "workshop", 5400),
    ("atlas", "books", 3200),
    ("cookbook", "books", 2499),
];
const COUNTRIES: [&str; 8] = ["US", "US", "US", "DE", "DE", "GB", "JP", "BR"];
const USERS: usize = 800;
/// How many visitors browse at once while the demo runs.
const VISITORS: usize = 12;
/// How many of the latest orders may still be cancelled.
const OPEN_ORDERS: usize = 200;

#[derive(Default)]
pub struct Activity {
    pub page_views: Vec<Value>,
    pub orders: Vec<Value>,
}

pub struct Shop {
    dice: StdRng,
    next_order: i64,
    open_orders: Vec<Value>,
    visitors: [usize; VISITORS],
}

pub fn products() -> Vec<Value> {
    PRODUCTS
        .map(|(sku, category, cents)| json!({ "sku": sku, "category": category, "price": money(cents) }))
        .into()
}

impl Shop {
    pub fn new() -> Self {
        let mut dice = StdRng::seed_from_u64(7);
        let visitors = std::array::from_fn(|_| dice.random_range(0..USERS));
        // Order ids follow the clock, so that a demo restarted on the same data reuses none.
        Self { dice, next_order: Utc::now().timestamp_millis(), open_orders: Vec::new(), visitors }
    }

    /// Whole visits, which are more frequent by day.
    pub fn history(&mut self, from: DateTime<Utc>, to: DateTime<Utc>) -> Activity {
        let mut activity = Activity::default();
        let mut start = from;
        while start < to {
            let (user, mut time) = (self.dice.random_range(0..USERS), start);
            for _ in 0..self.dice.random_range(1..10) {
                self.browse(user, time.min(to), &mut activity);
                time += TimeDelta::seconds(self.dice.random_range(5..240));
            }
            let longest_gap = if (8..22).contains(&start.hour()) { 240 } else { 720 };
            start += TimeDelta::seconds(self.dice.random_range(1..longest_gap));
        }
        activity
    }

    /// A moment's page views. A few come hours late, as from a phone that was offline.
    pub fn live(&mut self, now: DateTime<Utc>) -> Activity {
        let mut activity = Activity::default();
        for _ in 0..self.dice.random_range(3..10) {
            let seat = self.dice.random_range(0..VISITORS);
            if self.dice.random_bool(0.15) {
                self.visitors[seat] = self.dice.random_range(0..USERS);
            }
            let late = if self.dice.random_bool(0.03) { self.dice.random_range(1..600) } else { 0 };
            self.browse(self.visitors[seat], now - TimeDelta::minutes(late), &mut activity);
        }
        activity
    }

    fn browse(&mut self, user: usize, time: DateTime<Utc>, activity: &mut Activity) {
        let (sku, _, cents) = PRODUCTS[self.dice.random_range(0..PRODUCTS.len())];
        let on_product = self.dice.random_bool(0.7);
        let page = if on_product { format!("/products/{sku}") } else { "/".into() };
        let country = COUNTRIES[user % COUNTRIES.len()];
        activity.page_views.push(json!({ "ts": time, "user_id": user, "country": country, "page": page }));
        if on_product && self.dice.random_bool(0.15) {
            self.next_order += 1;
            let order = json!({
                "id": self.next_order,
                "placed_at": time,
                "updated_at": time,
                "user_id": user,
                "sku": sku,
                "amount": money(cents * self.dice.random_range(1..4)),
                "cancelled": false,
            });
            activity.orders.push(order.clone());
            if self.open_orders.len() == OPEN_ORDERS {
                self.open_orders.remove(0);
            }
            self.open_orders.push(order);
        } else if !self.open_orders.is_empty() && self.dice.random_bool(0.015) {
            let mut order = self.open_orders.remove(self.dice.random_range(0..self.open_orders.len()));
            // Visits overlap, so `time` may lie before the order's own. The cancellation must be the later version.
            order["updated_at"] = json!(Utc::now());
            order["cancelled"] = true.into();
            activity.orders.push(order);
        }
    }
}

fn money(cents: u32) -> String {
    format!("{}.{:02}", cents / 100, cents % 100)
}
