import java.math.BigDecimal;
import java.sql.Connection;
import java.sql.DatabaseMetaData;
import java.sql.Date;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Statement;
import java.sql.Timestamp;
import java.time.Instant;
import java.util.ArrayList;
import java.util.List;

/** The Postgres JDBC driver against the server that ../mod.rs has started and filled. */
public final class Jdbc {
    private static final String ENDLESS = "generate_series(1, 1000000000000000)";

    private Jdbc() {}

    public static void main(String[] arguments) throws SQLException {
        String url = "jdbc:postgresql://127.0.0.1:" + System.getenv("PGPORT") + "/dovetail";
        try (Connection db = DriverManager.getConnection(url, "anyone", "")) {
            try (Statement statement = db.createStatement();
                    ResultSet hour = statement.executeQuery("SELECT to_char(min(ts), 'HH24:MI') FROM sales")) {
                hour.next();
                expect("15:45", hour.getString(1));
            }
            expect(true, db.isValid(60));
            expect("public", db.getSchema());
            expect(Connection.TRANSACTION_READ_COMMITTED, db.getTransactionIsolation());
            browse(db.getMetaData());
            prepare(db);
            cancel(db);
            fetchInPieces(db);
        }
    }

    private static void browse(DatabaseMetaData meta) throws SQLException {
        expect("dovetail", text(meta.getCatalogs(), "TABLE_CAT"));
        expect("public", text(meta.getSchemas(null, "pub%"), "TABLE_SCHEM"));
        expect("sales TABLE, hourly VIEW",
                text(meta.getTables(null, "public", "%", null), "TABLE_NAME", "TABLE_TYPE"));
        expect("ts timestamptz NO",
                text(meta.getColumns(null, null, "sales", "ts"), "COLUMN_NAME", "TYPE_NAME", "IS_NULLABLE"));
        expect("10 2", text(meta.getColumns(null, null, "sales", "price"), "COLUMN_SIZE", "DECIMAL_DIGITS"));
        expect("", text(meta.getPrimaryKeys(null, "public", "sales"), "COLUMN_NAME"));
        expect("", text(meta.getImportedKeys(null, "public", "sales"), "FK_NAME"));
        expect("", text(meta.getIndexInfo(null, "public", "sales", false, true), "INDEX_NAME"));
        expect(true, text(meta.getTypeInfo(), "TYPE_NAME").contains("timestamptz"));
        expect(true, meta.getSQLKeywords().contains("ilike"));
    }

    /** From the fifth run on, the driver names the statement and asks for binary results. */
    private static void prepare(Connection db) throws SQLException {
        Instant time = Instant.parse("2024-03-01T10:15:00.25Z");
        String sql = "SELECT * FROM sales WHERE ts = ? AND country = ? AND quantity = ? AND customer = ?"
                + " AND price = ? AND weight = ? AND paid = ? AND due = ?";
        try (PreparedStatement query = db.prepareStatement(sql)) {
            List<Object> sale = List.of(Timestamp.from(time), "FR", 2, 9_000_000_000L,
                    new BigDecimal("19.99"), 0.5, true, Date.valueOf("2024-04-01"));
            for (int run = 0; run < 8; run++) {
                for (int index = 0; index < sale.size(); index++) {
                    query.setObject(index + 1, sale.get(index));
                }
                try (ResultSet rows = query.executeQuery()) {
                    expect(true, rows.next());
                    for (int index = 0; index < sale.size(); index++) {
                        expect(sale.get(index), rows.getObject(index + 1));
                    }
                    expect("numeric", rows.getMetaData().getColumnTypeName(5));
                    expect(2, rows.getMetaData().getScale(5));
                    expect(false, rows.next());
                }
            }
        }
    }

    private static void cancel(Connection db) throws SQLException {
        try (Statement query = db.createStatement()) {
            query.setQueryTimeout(1);
            query.executeQuery("SELECT max(value % 7) FROM " + ENDLESS);
            throw new AssertionError("an endless query ended");
        } catch (SQLException error) {
            expect("57014", error.getSQLState());
        }
    }

    private static void fetchInPieces(Connection db) throws SQLException {
        db.setAutoCommit(false);
        db.setReadOnly(true);
        try (Statement query = db.createStatement(); Statement other = db.createStatement()) {
            query.setFetchSize(1000);
            ResultSet rows = query.executeQuery("SELECT * FROM " + ENDLESS);
            expect("3", text(other.executeQuery("SELECT count(*) AS n FROM sales"), "n"));
            for (long number = 1; number <= 20_000; number++) {
                expect(true, rows.next());
                expect(number, rows.getLong(1));
            }
        }
        db.commit();
    }

    /** Some columns of all rows: spaces between columns, and commas between rows. */
    private static String text(ResultSet rows, String... columns) throws SQLException {
        List<String> lines = new ArrayList<>();
        while (rows.next()) {
            List<String> cells = new ArrayList<>();
            for (String column : columns) {
                cells.add(rows.getString(column));
            }
            lines.add(String.join(" ", cells));
        }
        return String.join(", ", lines);
    }

    private static void expect(Object expected, Object actual) {
        if (!expected.equals(actual)) {
            throw new AssertionError("expected " + expected + ", but got " + actual);
        }
    }
}
