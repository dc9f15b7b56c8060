package postgres

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

// Beat records that a member lives, and returns for how long each of the others has been silent, by the database's
// clock. One that has never beaten counts from now. Member 0 only watches. It tries once.
func (s *Store) Beat(ctx context.Context, member int64, others []int64) (map[int64]time.Duration, error) {
	const sql = `
		with own as (
			insert into nexusd_beats select $1::bigint where $1 <> 0 on conflict (member) do update set at = now())
		select member, now() - at from nexusd_beats where member = any ($2)`
	silences := map[int64]time.Duration{}
	err := s.request(ctx, s.own, firstTimeout, func(ctx context.Context, conn *pgxpool.Conn) error {
		var other int64
		var silence time.Duration
		rows, _ := conn.Query(ctx, sql, member, others) // ForEachRow returns the error
		_, err := pgx.ForEachRow(rows, []any{&other, &silence}, func() error {
			silences[other] = silence
			return nil
		})
		if err == nil && len(silences) < len(others) {
			const add = "insert into nexusd_beats select unnest($1::bigint[]) on conflict do nothing"
			_, err = conn.Exec(ctx, add, others)
		}
		return err
	})
	return silences, err
}

// Prune deletes the changes and the beats that are older than any broker may be behind. The last change stays.
func (s *Store) Prune(ctx context.Context) error {
	// A backlog goes in parts, each of which is sure to end in time.
	const part = 20_000
	const sql = `
		with beats as (delete from nexusd_beats where at < now() - interval '1h')
		delete from nexusd_changes where at < now() - interval '15min' and revision < least(
			(select min(revision) from nexusd_changes) + $1, (select revision from nexusd_head))`
	for deleted := int64(part); deleted == part; {
		err := s.request(ctx, s.views, onlyTimeout, func(ctx context.Context, conn *pgxpool.Conn) error {
			done, err := conn.Exec(ctx, sql, part)
			deleted = done.RowsAffected()
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}
