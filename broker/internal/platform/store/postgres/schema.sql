-- Brokers that start together take turns. The number spells "nexusd".
select pg_advisory_xact_lock(121382123107172);

-- Each value is sealed, so it would not compress.
create table if not exists nexusd_records (key bytea primary key, value bytea not null);
alter table nexusd_records alter column value set storage external;

-- The lock on this one row orders the commits, so revisions have no gaps and a reader cannot skip one.
create table if not exists nexusd_head (revision bigint not null);
insert into nexusd_head select 0 where not exists (select from nexusd_head);

create table if not exists nexusd_changes (
	revision bigint primary key,
	id text not null unique,
	writer text not null,
	keys bytea[] not null,
	at timestamptz not null default now()
);

create table if not exists nexusd_beats (member bigint primary key, at timestamptz not null default now());

-- A commit is one statement, so a broker that freezes holds no lock. It returns the new revision, or else -1 if what
-- the transaction read has changed, -2 if a cache is stale, and -3 if the fence is gone.
create or replace function nexusd_commit(
	commit_id text, commit_writer text, fence bytea,
	read_at bigint, read_keys bytea[], read_from bytea[], read_to bytea[],
	cached_at bigint[], cached_from bytea[], cached_to bytea[],
	set_keys bytea[], set_values bytea[], deleted_keys bytea[]
) returns bigint language plpgsql as $$
declare
	head bigint;
	earlier bigint;
begin
	if current_setting('synchronous_commit') = 'off' then
		perform set_config('synchronous_commit', 'on', true);
	end if;
	select revision into head from nexusd_head for update;

	-- The answer to an earlier try may have been lost.
	select revision into earlier from nexusd_changes where id = commit_id;
	if found then
		return earlier;
	end if;
	if fence is not null and not exists (select from nexusd_records where key = fence) then
		return -3;
	end if;
	for i in 1 .. coalesce(cardinality(cached_at), 0) loop
		if cached_at[i] < head and exists (
			select from nexusd_changes c, unnest(c.keys) k
			where c.revision between cached_at[i] + 1 and head and c.writer <> commit_writer
				and k >= cached_from[i] and k < cached_to[i]
		) then
			return -2;
		end if;
	end loop;
	if read_at < head and exists (
		select from nexusd_changes c, unnest(c.keys) k
		where c.revision between read_at + 1 and head and (
			k in (select unnest(read_keys))
			or exists (select from unnest(read_from, read_to) r (low, high) where k >= low and k < high))
	) then
		return -1;
	end if;

	delete from nexusd_records where key = any (deleted_keys);
	insert into nexusd_records select * from unnest(set_keys, set_values)
		on conflict (key) do update set value = excluded.value;
	insert into nexusd_changes values (head + 1, commit_id, commit_writer, set_keys || deleted_keys);
	update nexusd_head set revision = head + 1;
	return head + 1;
end
$$;
