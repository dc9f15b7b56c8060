package access

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func TestAStreamFollowsAnEditedExpiry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p, revoke := newTokenPrincipal(Token{ExpiresAt: time.Now().Add(time.Hour)}, "")
		defer revoke()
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
		p, revoke := newTokenPrincipal(Token{}, "")
		var editing sync.WaitGroup
		editing.Go(func() { p.apply(Token{ScopeSpec: ScopeSpec{ReadOnly: true}}) })
		ctx, release := p.BindWhile(t.Context(), func() bool { return !p.Scope().ReadOnly })
		editing.Wait()
		if !errors.Is(context.Cause(ctx), errEdited) {
			t.Fatalf("got %v, want the edit's error", context.Cause(ctx))
		}
		release()
		revoke()
		if len(p.checks) > 0 {
			t.Fatal("a check outlived its work")
		}
	}
}
