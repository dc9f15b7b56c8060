package postgres

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// Beat records that a member lives, and returns for how long each of the others has been silent, by the database's
// clock. One that has never beaten counts from now. It tries once.
func (s *Store) Beat(ctx context.Context, member int64, others []int64) (map[int64]time.Duration, error) {
	const sql = `
		with own as (insert into nexusd_beats values ($1) on conflict (member) do update set at = now())
		select member, now() - at from nexusd_beats where member = any ($2)`
	silences := map[int64]time.Duration{}
	err := statement(ctx, func(ctx context.Context) error {
		var other int64
		var silence time.Duration
		rows, _ := s.own.Query(ctx, sql, member, others) // ForEachRow returns the error
		_, err := pgx.ForEachRow(rows, []any{&other, &silence}, func() error {
			silences[other] = silence
			return nil
		})
		if err == nil && len(silences) < len(others) {
			_, err = s.own.Exec(ctx, "insert into nexusd_beats select unnest($1::bigint[]) on conflict do nothing", others)
		}
		return err
	})
	return silences, err
}

// Prune deletes the changes and the beats that are older than any broker may be behind.
func (s *Store) Prune(ctx context.Context) error {
	const sql = `
		delete from nexusd_changes where revision < (
			select revision from nexusd_changes where at > now() - interval '15min' order by revision limit 1);
		delete from nexusd_beats where at < now() - interval '1h'`
	return statement(ctx, func(ctx context.Context) error {
		_, err := s.pool.Exec(ctx, sql)
		return err
	})
}
