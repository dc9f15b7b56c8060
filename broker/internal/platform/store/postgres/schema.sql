-- Brokers that start together take turns, and all but the first find that the tables exist. The number spells "nexusd".
select pg_advisory_xact_lock(121382123107172);

-- The lock on this one row orders the commits, so revisions have no gaps and a reader cannot skip one.
create table nexusd_head (schema integer not null, revision bigint not null);
insert into nexusd_head values (1, 0);

-- Each value is sealed, so it would not compress.
create table nexusd_records (key bytea primary key, value bytea not null);
alter table nexusd_records alter column value set storage external;

create table nexusd_changes (
	revision bigint primary key,
	id text not null unique,
	writer text not null,
	keys bytea[] not null,
	at timestamptz not null default now()
);

-- A writer whose cache was stale several times in a row has the next turn at that cache's keys.
create table nexusd_turns (prefix bytea primary key, writer text not null, until timestamptz not null);

create table nexusd_beats (member bigint primary key, at timestamptz not null default now());

-- Whether every change after a revision is still known. One may have been pruned, or lost in a failover.
create function nexusd_knows(since bigint, head bigint) returns boolean language sql
return since = head or exists (select from nexusd_changes where revision = since + 1);

-- A commit is one statement, so a broker that freezes holds no lock. It returns the new revision, or else -1 if what
-- the transaction read has changed, -2 if a cache is stale, and -3 if the fence is gone.
create function nexusd_commit(
	commit_id text, commit_writer text, fence bytea,
	read_at bigint, read_keys bytea[], read_from bytea[], read_to bytea[],
	cached_at bigint[], cached_from bytea[], cached_to bytea[], starved boolean,
	set_keys bytea[], set_values bytea[], deleted_keys bytea[], repeated boolean
) returns bigint language plpgsql
-- A plan that was made while a table was nearly empty must not go on reading all of it.
set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
	head bigint;
	earlier bigint;
begin
	select revision into head from nexusd_head for update;

	-- The answer to an earlier try may have been lost.
	select revision into earlier from nexusd_changes where id = commit_id;
	if found then
		return earlier;
	end if;
	if fence is not null and not exists (select from nexusd_records where key = fence) then
		return -3;
	end if;
	if cached_at is not null then
		-- An earlier try may yet arrive, so a repeated commit is refused only for a cause that lasts.
		if not repeated and exists (
			select from nexusd_turns
			where prefix = any (cached_from) and writer <> commit_writer and until > clock_timestamp()
		) then
			return -2;
		end if;
		for i in 1 .. cardinality(cached_at) loop
			if cached_at[i] <> head and (not nexusd_knows(cached_at[i], head) or exists (
				select from nexusd_changes c, unnest(c.keys) k
				where c.revision > cached_at[i] and c.writer <> commit_writer
					and k >= cached_from[i] and k < cached_to[i]
			)) then
				if starved then
					insert into nexusd_turns values (cached_from[i], commit_writer, clock_timestamp() + '250ms')
						on conflict (prefix) do update set writer = excluded.writer, until = excluded.until;
				end if;
				return -2;
			end if;
		end loop;
	end if;
	if read_at <> head and (not nexusd_knows(read_at, head) or exists (
		select from nexusd_changes c, unnest(c.keys) k
		where c.revision > read_at and (
			k in (select unnest(read_keys))
			or exists (select from unnest(read_from, read_to) r (low, high) where k >= low and k < high))
	)) then
		return -1;
	end if;

	if starved then
		delete from nexusd_turns where prefix = any (cached_from);
	end if;
	if deleted_keys is not null then
		delete from nexusd_records where key = any (deleted_keys);
	end if;
	insert into nexusd_records select * from unnest(set_keys, set_values)
		on conflict (key) do update set value = excluded.value;
	insert into nexusd_changes values (head + 1, commit_id, commit_writer, set_keys || deleted_keys);
	update nexusd_head set revision = head + 1;
	return head + 1;
end
$$;

-- Makes the transaction wait for the disk, even where the server's default does not.
create function nexusd_flush() returns text language sql
return case when current_setting('synchronous_commit') = 'off' then set_config('synchronous_commit', 'on', true) end;
