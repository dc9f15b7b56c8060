package authn

import (
	"context"
	"errors"
	"reflect"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/authz"
)

func TestAStreamFollowsAnEditedExpiry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := NewPrincipal(t.Context(), MCPToken, "", "", authz.FullScope())
		p.apply(Token{ExpiresAt: time.Now().Add(time.Hour)})
		ctx, release := p.BindUntilExpiry(t.Context())
		defer release()
		later := time.Now().Add(3 * time.Hour)
		p.apply(Token{ExpiresAt: later})
		<-ctx.Done()
		if !time.Now().Equal(later) {
			t.Errorf("it ended at %v, want %v", time.Now(), later)
		}
	})
}

func TestWorkThatBeginsDuringAnEditIsCancelledToo(t *testing.T) {
	for range 200 {
		p := NewPrincipal(t.Context(), MCPToken, "", "", authz.FullScope())
		var editing sync.WaitGroup
		editing.Go(func() { p.apply(Token{ScopeSpec: authz.ScopeSpec{ReadOnly: true}}) })
		ctx, release := p.BindWhile(t.Context(), func() bool { return !p.Scope().ReadOnly })
		editing.Wait()
		if !errors.Is(context.Cause(ctx), errEdited) {
			t.Fatalf("got %v, want the edit's error", context.Cause(ctx))
		}
		release()
		if p.checks.Len() > 0 {
			t.Fatal("a check outlived its work")
		}
	}
}

func TestARevocationEndsWorkWhateverHasEndedBeforeIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		valid, revoke := context.WithCancel(t.Context())
		p := NewPrincipal(valid, MCPToken, "", "", authz.FullScope())
		p.NewBinding(t.Context()).Release()
		first, second := p.NewBinding(t.Context()), p.NewBinding(t.Context())
		first.Release()
		first.Release()
		revoke()
		synctest.Wait()
		for _, b := range []*Binding{second, p.NewBinding(t.Context())} {
			if !errors.Is(context.Cause(b), errRevoked) {
				t.Errorf("got %v, want the revocation's error", context.Cause(b))
			}
			b.Release()
		}
	})
}

func TestAZeroPrincipalMayUseNothing(t *testing.T) {
	if scope := new(Principal).Scope(); !reflect.ValueOf(*scope).IsZero() {
		t.Errorf("its scope is %+v", scope)
	}
}
