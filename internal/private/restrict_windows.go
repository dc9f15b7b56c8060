package private

import (
	"fmt"
	"os"
	"os/user"

	"golang.org/x/sys/windows"
)

// restrict replaces an inherited access list with one for this user, and for the system and its administrators, who are
// what root is elsewhere. A list that inherits nothing was set on purpose, and stays.
func restrict(path string) error {
	current, err := windows.GetNamedSecurityInfo(path, windows.SE_FILE_OBJECT, windows.DACL_SECURITY_INFORMATION)
	if err != nil {
		return err
	}
	if control, _, err := current.Control(); err != nil || control&windows.SE_DACL_PROTECTED != 0 {
		return err
	}
	self, err := windows.GetCurrentProcessToken().GetTokenUser()
	if err != nil {
		return err
	}
	return allowOnly(path, self.User.Sid.String())
}

// Chown makes a private file another user's.
func Chown(file *os.File, to *user.User) error { return allowOnly(file.Name(), to.Uid) }

// OwnedByOther is always false on Windows, where the administrators may own a user's private folder.
func OwnedByOther(string, *user.User) bool { return false }

func allowOnly(path, sid string) error {
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	inheritance := ""
	if info.IsDir() {
		inheritance = "OICI"
	}
	wanted, err := windows.SecurityDescriptorFromString(
		fmt.Sprintf("D:P(A;%[1]s;FA;;;%[2]s)(A;%[1]s;FA;;;SY)(A;%[1]s;FA;;;BA)", inheritance, sid))
	if err != nil {
		return err
	}
	list, _, err := wanted.DACL()
	if err != nil {
		return err
	}
	return windows.SetNamedSecurityInfo(path, windows.SE_FILE_OBJECT,
		windows.DACL_SECURITY_INFORMATION|windows.PROTECTED_DACL_SECURITY_INFORMATION, nil, nil, list, nil)
}
