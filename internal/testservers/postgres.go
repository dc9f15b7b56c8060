package testservers

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
)

// PostgresOptions are for StartPostgres.
type PostgresOptions struct {
	// Fsync makes commits wait for the disk, as in production. Without it, data survives all but a loss of power.
	Fsync bool
	// Settings are further ones, such as "shared_buffers=1GB".
	Settings []string
}

// Postgres is a PostgreSQL server whose superuser needs no password.
type Postgres struct {
	server
	// Address is the same after Stop and Start, and URL names the database "postgres" there.
	Address, URL string

	port int
	args []string
}

// StartPostgres makes a new server, and waits until it answers.
func StartPostgres(options PostgresOptions) (_ *Postgres, err error) {
	p := &Postgres{port: FreePort()}
	p.Address = loopback(p.port)
	p.URL = databaseURL(p.Address)
	if p.server, err = newServer("postgres"); err != nil {
		return nil, err
	}
	defer closeOnError(&err, p.Close)
	if err := p.leaveRoot(); err != nil {
		return nil, err
	}
	err = p.launch(syscall.SIGTERM, "initdb", "--pgdata=data", "--username=postgres", "--auth=trust", "--encoding=UTF8",
		"--no-sync")
	if err != nil {
		return nil, err
	}
	if <-p.exited; !p.cmd.ProcessState.Success() {
		return nil, fmt.Errorf("initdb failed: %s", p.Log())
	}
	p.args = []string{"-D", "data"}
	for _, setting := range append([]string{
		"listen_addresses=127.0.0.1", "port=" + strconv.Itoa(p.port), "unix_socket_directories=",
		"max_connections=1000", "fsync=" + strconv.FormatBool(options.Fsync),
	}, options.Settings...) {
		p.args = append(p.args, "-c", setting)
	}
	return p, p.Start()
}

// Start starts the server again after Stop or Crash, and waits until it answers.
func (p *Postgres) Start() error {
	if err := p.launch(syscall.SIGQUIT, "postgres", p.args...); err != nil {
		return err
	}
	return p.await(func() error { return ping(p.URL) })
}

// Stop ends every connection and shuts down cleanly, as a restart of the service does.
func (p *Postgres) Stop() error { return p.stop(syscall.SIGINT) }

// Crash stops without a checkpoint, so that Start must recover from the log.
func (p *Postgres) Crash() error { return p.stop(syscall.SIGQUIT) }

// Close stops the server, and deletes its data.
func (p *Postgres) Close() error { return p.close(syscall.SIGQUIT) }

// PgBouncer pools the connections to every database of a server, in transaction mode.
type PgBouncer struct {
	server
	// URL names the database "postgres" at Address.
	Address, URL string
}

const pgBouncerConfig = `[databases]
* = host=127.0.0.1 port=%d user=postgres

[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %d
unix_socket_dir =
auth_type = any
pool_mode = transaction
max_client_conn = 2000
; So that a client's next transaction is likely to get another connection.
server_round_robin = 1
; The default would add up to 15 s to a restart of PostgreSQL.
server_login_retry = 1
log_connections = 0
log_disconnections = 0
`

// StartPgBouncer starts one in front of p, and waits until it answers.
func StartPgBouncer(p *Postgres) (_ *PgBouncer, err error) {
	port := FreePort()
	b := &PgBouncer{Address: loopback(port), URL: databaseURL(loopback(port))}
	if b.server, err = newServer("pgbouncer"); err != nil {
		return nil, err
	}
	defer closeOnError(&err, b.Close)
	if err := errors.Join(b.leaveRoot(), b.write("config", fmt.Sprintf(pgBouncerConfig, p.port, port))); err != nil {
		return nil, err
	}
	if err := b.launch(syscall.SIGKILL, "pgbouncer", "config"); err != nil {
		return nil, err
	}
	return b, b.await(func() error { return ping(b.URL) })
}

// Close stops PgBouncer.
func (b *PgBouncer) Close() error { return b.close(syscall.SIGKILL) }

func databaseURL(address string) string {
	return "postgres://postgres@" + address + "/postgres?sslmode=disable"
}

func ping(url string) error {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	conn, err := pgx.Connect(ctx, url)
	if err != nil {
		return err
	}
	return errors.Join(conn.Ping(ctx), conn.Close(ctx))
}

func closeOnError(err *error, closeServer func() error) {
	if *err != nil {
		*err = errors.Join(*err, closeServer())
	}
}
